"""`python -m docs.generate`."""

from docs.generate import PAGES, ROOT

if __name__ == "__main__":
    for path, page in PAGES.items():
        (ROOT / path).write_text(page(), encoding="utf-8", newline="\n")
        print(f"Wrote {path}")
