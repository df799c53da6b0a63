"""Into how many chunks the overlapped collectives are cut: the table's "chunks", for each number of ranks."""

from quantlib.target import Target
from quantlib.tuning.table import KINDS_OF_CHUNKS, MOST_CHUNKS, user_chunks

__all__ = ["MOST_CHUNKS", "chunk_counts"]

_DEFAULT = 4


def chunk_counts(target: Target, ranks: int) -> list[int]:
    entry = {} if "tuning" in target.disabled else user_chunks(target).get(str(ranks), {})
    return [entry.get(kind, _DEFAULT if ranks > 1 else 1) for kind in KINDS_OF_CHUNKS]
