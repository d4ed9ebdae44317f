"""Matches each adapter tensor to a parameter of the base model, checks it, and plans each tensor to write."""

import re
from collections.abc import Iterable
from dataclasses import replace

from truetune.errors import InputError, quote
from truetune.export.merge.adapters import Adapter
from truetune.export.merge.changes import LowRank, Magnitudes, NewRows, Offset, Recipe
from truetune.export.merge.weight_map import WeightMap
from truetune.export.stored import Stored
from truetune.storage.tensor_files import Shape

OTHER_BASE = "Check that the adapter was made for this base."
DORA, LORA_BIAS = "lora_magnitude_vector", "lora_B.bias"


class Recipes:
    """The recipe for each merged tensor. An added adapter acts on the result of those before it, as in PEFT."""

    def __init__(self, weight_map: WeightMap, stored: dict[str, Stored]) -> None:
        self._weight_map = weight_map
        self._shapes = dict(weight_map.shapes)
        self._recipes = {name: Recipe(tensor, tensor) for name, tensor in stored.items()}
        self._tied_parameters = weight_map.by_token[:2] if weight_map.tied else []
        self._tied_tensors = [weight_map.pieces(parameter)[0].name for parameter in self._tied_parameters]
        self._left_out = [name for name in self._tied_tensors if name not in stored]
        present = [name for name in self._tied_tensors if name in stored]
        if self._left_out and not present:
            raise InputError(f"The base model's files have no {quote(self._left_out[0], 200)}. Fetch it again.")
        for name in self._left_out:
            self._recipes[name] = self._recipes[present[0]]
        self.warnings: list[str] = []
        self.tied = weight_map.tied
        self._untie_if_different()

    @property
    def tensors(self) -> dict[str, Recipe]:
        return {name: recipe for name, recipe in self._recipes.items() if not (self.tied and name in self._left_out)}

    @property
    def vocabulary(self) -> int | None:
        """The new size of the vocabulary, or None if no adapter has changed it."""
        original = self._weight_map.shapes
        resized = [name for name in self._weight_map.by_token if self._shapes.get(name) != original.get(name)]
        return self._shapes[resized[0]][0] if resized else None

    def add(self, adapter: Adapter) -> None:
        in_place = adapter.in_place
        given = [in_place[name] for name in self._tied_parameters if name in in_place]
        if self.tied and given:
            in_place = dict.fromkeys(self._tied_parameters, given[0]) | in_place
        for parameter, tensor in (in_place | adapter.copies).items():
            self._replace(adapter, parameter, tensor)
        if len({self._shapes[name][0] for name in self._weight_map.by_token if name in self._shapes}) > 1:
            raise adapter.error(
                "changes the size of the vocabulary in the embedding or the head, but not in both. "
                "Save it again with save_embedding_layers=True."
            )
        for module, tensor in adapter.tokens.items():
            self._add_token_rows(adapter, module, tensor)
        for (module, depth), parts in adapter.factors.items():
            self._add_low_rank(adapter, module, depth, parts)
        self._untie_if_different()
        self._warn_of_gaps(adapter)

    def _untie_if_different(self) -> None:
        if self.tied:
            one, other = (self._recipes[name] for name in self._tied_tensors)
            self.tied = one is other or one.equals(other)

    def _replace(self, adapter: Adapter, parameter: str, tensor: Stored) -> None:
        shape = self._shape(adapter, parameter, tensor)
        if parameter in self._weight_map.by_token:  # the adapter may resize the vocabulary
            shape = (*tensor.shape[:1], *shape[1:])
        _check_shape(adapter, tensor, shape)
        self._shapes[parameter] = tensor.shape
        for piece in self._weight_map.pieces(parameter):
            before = self._recipes[piece.name]
            if tensor.is_float != before.original.is_float:
                raise adapter.error(f"{quote(tensor.name, 200)} is of the type {tensor.dtype}. {OTHER_BASE}")
            self._recipes[piece.name] = after = Recipe(before.original, tensor, taken=piece.rows)
            has_warned = any(adapter.name in warning for warning in self.warnings)
            if before.is_changed and tensor.is_float and not has_warned and not after.equals(before):
                self.warnings.append(
                    f"{adapter.name} holds whole tensors, such as {parameter}, "
                    "which replace what earlier adapters did to them."
                )

    def _add_token_rows(self, adapter: Adapter, module: str, tensor: Stored) -> None:
        parameter = f"{module}.weight"
        ids = adapter.settings.trainable_token_indices
        count, *width = self._shape(adapter, parameter, tensor)
        if isinstance(ids, dict):  # a tied head has the embedding's
            owners = [module, *(name.removesuffix(".weight") for name in self._tied_parameters[:1])]
            ids = next((ids[key] for owner in owners for key in ids if owner.endswith(key)), None)
        if ids and max(ids) >= count and len({index for index in ids if index >= count}) == max(ids) + 1 - count:
            count = max(ids) + 1
            self._grow(count)
        if not ids or not all(0 <= index < count for index in ids):
            raise adapter.error(
                f"trainable_token_indices doesn't name rows of the {count:,} in {parameter}. {OTHER_BASE}"
            )
        _check_shape(adapter, tensor, (len(ids), *width))
        changed = [parameter]
        if self.tied and parameter == self._tied_parameters[0]:  # PEFT gives them to a tied head too
            head = self._tied_parameters[1]
            if head.removesuffix(".weight") not in adapter.tokens and head not in adapter.copies:
                changed.append(head)
        for name in (self._weight_map.pieces(each)[0].name for each in changed):
            self._recipes[name] = self._recipes[name].then(NewRows(tensor, ids))

    def _grow(self, count: int) -> None:
        """Gives the embedding and the head room for so many tokens."""
        for parameter in filter(self._shapes.__contains__, self._weight_map.by_token):
            self._shapes[parameter] = shape = (count, *self._shapes[parameter][1:])
            name = self._weight_map.pieces(parameter)[0].name
            self._recipes[name] = replace(self._recipes[name], grown=shape)

    def _add_low_rank(self, adapter: Adapter, module: str, depth: int, parts: dict[str, Stored]) -> None:
        any_part = next(iter(parts.values()))
        is_embedding = any(part.startswith("lora_embedding") for part in parts)
        needed = ["lora_embedding_A", "lora_embedding_B"] if is_embedding else ["lora_A.weight", "lora_B.weight"]
        if adapter.settings.use_dora:
            needed.append(DORA)
        if odd := sorted((parts.keys() - {LORA_BIAS}) ^ set(needed)):
            fault = f"has no use for {odd[0]}" if odd[0] in parts else f"lacks {odd[0]}"
            raise adapter.error(f"by its config, {quote(module, 200)} {fault}. Save the adapter again.")
        parameter, pattern_key = self._target_parameter(adapter, module, depth, any_part)
        shape = self._shape(adapter, parameter, any_part)
        if len(shape) != 2 and not (len(shape) == 3 and pattern_key == parameter):
            raise adapter.error(
                f"{quote(module, 200)} is no linear layer or embedding, and only those are merged. Use PEFT."
            )
        can_be_transposed = len(shape) == 3 or pattern_key == module
        transposed = is_embedding or (can_be_transposed and parameter in self._weight_map.transposed)
        outputs, inputs = (shape[-1], shape[-2]) if transposed else (shape[-2], shape[-1])
        rank, scale = adapter.settings.rank_and_scale(pattern_key)
        experts = shape[0] if len(shape) == 3 else 1
        a, b = (parts[part] for part in needed[:2])
        _check_shape(adapter, a, (rank * experts, inputs))
        _check_shape(adapter, b, (outputs, rank * experts))
        for piece in self._weight_map.pieces(parameter):
            recipe = self._recipes[piece.name].then(LowRank(a, b, scale, transposed, experts, piece.rows))
            if DORA in parts:
                _check_shape(adapter, parts[DORA], (outputs,))
                recipe = recipe.then(Magnitudes(parts[DORA], recipe if transposed else None, piece.rows))
            self._recipes[piece.name] = recipe
        if bias := parts.get(LORA_BIAS):
            if f"{module}.bias" not in self._shapes:
                raise adapter.error(
                    f"lora_bias adds a bias to {module}, which has none to add it to. Keep it as an adapter."
                )
            _check_shape(adapter, bias, (outputs,))
            [piece] = self._weight_map.pieces(f"{module}.bias")
            self._recipes[piece.name] = self._recipes[piece.name].then(Offset(bias, scale))

    def _target_parameter(self, adapter: Adapter, module: str, depth: int, tensor: Stored) -> tuple[str, str]:
        """Returns the parameter that a module's LoRA changes, and its name for rank_pattern and alpha_pattern."""
        if wanted := adapter.settings.target_parameters:
            own = [name for name in self._shapes if name.rpartition(".")[0] == module and _has_suffix(name, wanted)]
            if depth < len(own):  # each wraps the one before
                return own[-1 - depth], own[-1 - depth]
        self._shape(adapter, f"{module}.weight", tensor)
        if depth or not (_is_target(adapter, module) or f"{module}.weight" in self._tied_parameters):
            raise adapter.error(
                f"{quote(tensor.name, 200)} is for a module that its config doesn't target, so PEFT would ignore it. "
                "Restore the adapter's own config."
            )
        return f"{module}.weight", module

    def _shape(self, adapter: Adapter, parameter: str, tensor: Stored) -> Shape:
        if parameter not in self._shapes:
            raise adapter.error(
                f"{quote(tensor.name, 200)} finds no place: the base has no {quote(parameter, 200)}. {OTHER_BASE}"
            )
        return self._shapes[parameter]

    def _warn_of_gaps(self, adapter: Adapter) -> None:
        """Warns of targeted modules that the adapter has nothing for, as when it was made for a shallower model."""
        settings = adapter.settings
        changed = adapter.parameters
        if settings.layers_to_transform is not None or settings.exclude_modules or settings.modules_to_save:
            return
        kinds = {re.sub(r"\d+", "", name) for name in changed}
        unchanged = [name for name in self._shapes.keys() - changed if re.sub(r"\d+", "", name) in kinds]
        weights = [name for name in unchanged if name.endswith(".weight")]
        if gaps := [name for name in weights if _is_target(adapter, name.removesuffix(".weight"))]:
            self.warnings.append(
                f"{adapter.name} has nothing for {len(gaps)} of the modules that it targets, "
                f"such as {min(gaps)}. {OTHER_BASE}"
            )


def _is_target(adapter: Adapter, module: str) -> bool:
    targets = adapter.settings.target_modules
    if isinstance(targets, str):
        return targets == "all-linear" or bool(re.fullmatch(targets, module))
    return targets is None or _has_suffix(module, targets)


def _has_suffix(name: str, suffixes: Iterable[str]) -> bool:
    return any(f".{name}".endswith(f".{suffix}") for suffix in suffixes)


def _check_shape(adapter: Adapter, tensor: Stored, shape: Shape) -> None:
    if tensor.shape != shape:
        raise adapter.error(
            f"{quote(tensor.name, 200)} has the shape {list(tensor.shape)}, but the base and the adapter's config call "
            f"for {list(shape)}. {OTHER_BASE} If it grew the vocabulary, save it with save_embedding_layers=True."
        )
