"""Reads the arguments that choose layers by name: `skip`, and a recipe for each glob."""

import functools
import itertools
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase

from torch import nn

from quantlib.modules.core.checks import check_model
from quantlib.recipes.recipe import Recipe, check_recipe

Predicate = Callable[[str, nn.Module], bool]
Skip = str | Iterable[str] | Predicate
RecipeChoice = Recipe | Mapping[str, Recipe] | None
# The recipe to bind to each module. One that is absent keeps its own.
Recipes = Mapping[nn.Module, Recipe]


def as_list(names: object) -> list[object]:
    return list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]


def _matches(name: str, glob: str) -> bool:
    return fnmatchcase(f".{name}.", f"*.{glob}.*")


def _literal_runs(glob: str) -> list[str]:
    """Runs of whole parts that every match contains. A `[...]` may hold a dot, so it ends no part."""
    parts = re.sub(r"(?s)\[.*\]", "?", glob).split(".")
    runs = itertools.groupby(parts, key=lambda part: "*" in part or "?" in part)
    return [".".join(run) for wild, run in runs if not wild]


class _NameIndex:
    """Finds a glob's matches among the names that contain its rarest literal run, instead of among all."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = list(names)
        self._containing: dict[str, list[str]] = defaultdict(list)
        for name in self._names:
            parts = name.split(".")
            for start, end in itertools.combinations(range(len(parts) + 1), 2):
                self._containing[".".join(parts[start:end])].append(name)

    def matching(self, glob: str) -> list[str]:
        candidates = min((self._containing.get(run, []) for run in _literal_runs(glob)), key=len, default=self._names)
        return [name for name in candidates if _matches(name, glob)]


class ModuleFilter:
    """A model's modules with all their `names`, which of them are `skipped`, and their new `recipes`."""

    def __init__(self, caller: str, model: nn.Module, recipe: RecipeChoice, skip: Skip) -> None:
        check_model(caller, model)
        self._caller, self.model = caller, model
        self.names: dict[nn.Module, list[str]] = defaultdict(list)
        self._modules = dict(model.named_modules(remove_duplicate=False))
        for name, module in self._modules.items():
            self.names[module].append(name)
        self.recipes, self.skipped = self._recipes(recipe), self._predicate(skip)
        self.named_for_a_recipe = set(self.recipes if isinstance(recipe, Mapping) else ())

    @functools.cached_property
    def _index(self) -> _NameIndex:
        return _NameIndex(self._modules)

    def _recipes(self, recipe: RecipeChoice) -> Recipes:
        if not isinstance(recipe, Mapping):
            check_recipe(self._caller, recipe)
            return {} if recipe is None else dict.fromkeys(self.names, recipe)
        chosen: dict[nn.Module, Recipe] = {}
        for glob, value in recipe.items():
            if not isinstance(glob, str) or not isinstance(value, Recipe):
                raise TypeError(
                    f"{self._caller}: recipe maps {glob!r} to {value!r:.80}. Map name globs to Recipe instances; "
                    "Recipe.from_dict makes one from a plain dict, and `skip` leaves layers out."
                )
            if not (names := self._index.matching(glob)):
                raise ValueError(f"{self._caller}: recipe's {glob!r} matches no name in model.named_modules().")
            chosen |= {self._modules[name]: value for name in names}
        return chosen

    def _predicate(self, skip: Skip) -> Predicate:
        if callable(skip) and not isinstance(skip, (nn.Module, type)):
            return skip
        globs = as_list(skip)
        if not all(isinstance(glob, str) for glob in globs):
            raise TypeError(
                f"{self._caller}: skip must be a name glob, a list of them, or a function of (name, module)."
            )
        matched: set[str] = set()
        for glob in globs:
            if not (names := self._index.matching(str(glob))):
                warnings.warn(f"{self._caller}: skip={glob!r} matches no name in model.named_modules().", stacklevel=4)
            matched.update(names)
        return lambda name, _: name in matched


_HEAD_NAMES = {"lm_head", "head", "output_head", "embed_out", "to_logits", "classifier", "score", "qa_outputs"}
# These also name projections inside a model's repeated blocks, whose paths hold a number.
_TOP_LEVEL_HEAD_NAMES = {"output", "unembed", "unembedding", "logits", "seq_relationship"}
# The heads of Megatron and ChatGLM, fairseq, OLMo and GPT-NeoX. Attention and MLPs use these names at any depth.
_PROJECTION_OR_HEAD_NAMES = {"output_layer", "output_projection", "ff_out", "final_linear"}
_ROUTER_NAMES = {"gate", "gating", "wg", "shared_expert_gate"}

# Sibling layers that vLLM and SGLang join into one matrix, in their order there.
_JOINED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)
JOINED_WITH = {name: group for group in _JOINED for name in group}

# Where PEFT moves a layer that it wraps.
_PEFT_SUFFIX = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)$")


class LayerRoles:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._heads = _heads(model)
        self._input_widths = {_widths(module)[0] for module in model.modules()}

    def default_skip_reason(self, name: str, layer: nn.Module) -> str | None:
        """What makes the layer at `name` special, or None. A layer that is itself the model has no role."""
        if not name:
            return None
        path = _PEFT_SUFFIX.sub("", name).split(".")
        if any(part.startswith("lora_") for part in path):
            return "LoRA adapter"
        if layer in self._heads or _is_named_as_head(path) or self._ends_a_stage(path, layer):
            return "output head"
        if any("router" in part for part in path) or self._gates_experts(path):
            return "MoE router"
        return None

    def _ends_a_stage(self, path: list[str], layer: nn.Module) -> bool:
        """Whether it is the head of a pipeline's last stage, which has no embedding and may itself be numbered."""
        if path[-1] not in _PROJECTION_OR_HEAD_NAMES and path[-1] not in _TOP_LEVEL_HEAD_NAMES:
            return False
        # A block's last projection goes back to the model's width, which other layers read.
        if _widths(layer)[1] not in self._input_widths:
            return True
        if any(part.isdigit() for part in path):
            return False
        siblings = self._model.get_submodule(".".join(path[:-1])).named_modules()
        return any(re.search(r"(^|\.)(layers|blocks)\.\d+$", name) for name, _ in siblings)

    def _gates_experts(self, path: list[str]) -> bool:
        # A gated MLP also has a `gate`, but no experts beside it.
        return any(
            part in _ROUTER_NAMES
            and any("expert" in name for name, _ in self._model.get_submodule(".".join(path[:depth])).named_children())
            for depth, part in enumerate(path)
        )


def _widths(module: nn.Module) -> tuple[object, object]:
    """The input and output widths of a Linear or Conv1D, and None for other modules."""
    names = ("in_features", "out_features") if isinstance(module, nn.Linear) else ("nx", "nf")
    width_in, width_out = (vars(module).get(name) for name in names)
    return (width_in, width_out) if isinstance(width_in, int) else (None, None)


def _is_named_as_head(path: list[str]) -> bool:
    """The layer itself, or a module around it, as in `classifier.out_proj` and `head.1`."""
    outside_blocks = list(itertools.takewhile(lambda part: not part.isdigit(), path))
    if path[-1] in _HEAD_NAMES or (outside_blocks == path and path[-1] in _TOP_LEVEL_HEAD_NAMES):
        return True
    return any(part in _HEAD_NAMES or part.endswith("_head") for part in outside_blocks)


def _heads(model: nn.Module) -> set[nn.Module]:
    """Layers that the model declares as its head, that are tied to an embedding, or that end it at a vocabulary."""
    heads: set[nn.Module] = set()
    for module in model.modules():
        declare = getattr(type(module), "get_output_embeddings", None)
        if declare is not None and isinstance(head := declare(module), nn.Module):
            heads.update(head.modules())
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    linears = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    tables = {id(embedding.weight) for embedding in embeddings}
    heads.update(layer for _, layer in linears if id(layer._parameters.get("weight")) in tables)
    if linears and embeddings and not heads:
        (name, last), vocabulary = linears[-1], max(embeddings, key=lambda embedding: embedding.num_embeddings)
        # A layer inside a block, or one back to the model's width, matches an embedding's length only by chance.
        in_block = any(part.isdigit() for part in name.split(".")[:-1])
        if not in_block and last.out_features == vocabulary.num_embeddings != vocabulary.embedding_dim:
            heads.add(last)
    return heads
