"""`make frameworks` runs these tests, and no other target collects them. A missing framework is an error."""

import os

# torchtitan reads its text with `datasets`, which would report the call and keep a copy in the user's cache.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_DATASETS_CACHE"] = os.path.join(os.environ["XDG_CACHE_HOME"], "datasets")
