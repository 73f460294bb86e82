"""What a model takes as input, and fitting a user's arrays to that."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import ValueInfoProto, helper

from faqonnx.base.errors import InputError, listing
from faqonnx.base.weight import Array
from faqonnx.data.lookups import stored_scales
from faqonnx.data.tokens import TokenInputs
from faqonnx.graph.model import Model
from faqonnx.graph.operators import traits
from faqonnx.graph.scope import Scope

_BATCH_ELEMENTS = 1 << 20  # small batches stay in the processor's cache, and measure fastest
_MAX_BATCH = 64
_BATCH_LOGITS, _USUAL_TOKENS, _USUAL_VOCABULARY = 1 << 24, 256, 1 << 16
# The inputs that detectors take beside their pictures, and one picture's entry, from its height and width.
_FROM_SIZE: dict[str, Callable[[int, int], Any]] = {
    "orig_target_sizes": lambda height, width: (width, height),  # RT-DETR and D-FINE
    "im_shape": lambda height, width: (height, width),  # PaddleDetection
    "image_shape": lambda height, width: (height, width),
    "scale_factor": lambda height, width: (1, 1),  # PaddleDetection
    "pixel_mask": lambda height, width: np.ones((height, width)),  # DETR
}


@dataclass(frozen=True)
class Input:
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] | None  # None: any length, or any rank
    quantization: tuple[float, int] | None = None  # the scale and zero point, if it takes 8-bit codes

    def __str__(self) -> str:
        shape = "" if self.shape is None else f" [{', '.join(str(size or '?') for size in self.shape)}]"
        return f"{self.name} ({self.dtype}{shape})"

    def cast(self, array: Array, source: str) -> Array:
        """Convert between float types, or between integer types that hold the values."""
        if array.dtype != self.dtype:
            floats = array.dtype.kind == "f" and self.dtype.kind in "fV"
            integers = array.dtype.kind in "iub" and self.dtype.kind in "iub"
            if not floats and not (integers and np.array_equal(array.astype(self.dtype), array)):
                pictures = " If these are pictures, pass --preprocess." if array.dtype == np.uint8 else ""
                raise InputError(
                    f"{source} has {array.dtype} values for the input {self}. Save them as {self.dtype}.{pictures}"
                )
        with np.errstate(over="ignore"):
            array = np.asarray(array, self.dtype, order="C")
        if self.dtype.kind == "f" and not np.isfinite(array).all():
            raise InputError(f"{source} has NaN or infinite values for the input {self.name}. Remove those samples.")
        return array

    def codes(self, values: Array) -> Array:
        """Quantize real values as the model expects them."""
        assert self.quantization
        (scale, zero_point), ends = self.quantization, np.iinfo(self.dtype)
        return np.asarray((np.rint(values / np.float32(scale)) + zero_point).clip(ends.min, ends.max), self.dtype)

    def check_shape(self, shape: tuple[int, ...], source: str, first: int) -> None:
        wanted = self.shape
        if wanted is not None and (
            len(shape) != len(wanted)
            or any(size not in (None, have) for size, have in zip(wanted[first:], shape[first:], strict=True))
        ):
            given = f"samples of shape {list(shape[1:])}" if first else f"the shape {list(shape)}"
            raise InputError(
                f"{source} has {given} for the input {self}. Give arrays of the model's shape, samples first."
            )


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Input, ...]
    one_by_one: bool  # a sample's result would depend on the others in its batch
    tokens: TokenInputs | None = None  # set if the model reads token ids

    @classmethod
    def of(cls, model: Model) -> "Signature":
        scope = Scope(model)
        inputs = tuple(_input(scope, value) for value in scope.input_values)
        one_by_one = any(traits(node, any_domain=True).batch_range for _, node in scope.walk())
        return cls(inputs=inputs, one_by_one=one_by_one, tokens=TokenInputs.find(scope))

    @property
    def fixed_batch(self) -> int | None:
        if self.tokens and not self.tokens.has_rows:
            return self.tokens.batch or 1
        return next((input.shape[0] for input in self.inputs if input.shape and input.shape[0]), None)

    @property
    def picture(self) -> Input | None:
        """The one input that is left if those that follow from a picture's size are filled in, if it can be a picture."""
        rest = [input for input in self.inputs if input.name not in _FROM_SIZE]
        return rest[0] if len(rest) == 1 and (rest[0].shape is None or len(rest[0].shape) in (3, 4)) else None

    def with_sizes(self, inputs: dict[str, Array]) -> dict[str, Array]:
        """Fill in the inputs that follow from the pictures' size, so that boxes come in pixels of the model's input."""
        missing = [input for input in self.inputs if input.name not in inputs]
        if not missing or self.picture is None:
            return inputs
        pictures, filled = inputs[self.picture.name], dict(inputs)
        if (size := picture_size([pictures])) is None:
            raise InputError(f"The data has no array for the input {missing[0]}. Name it as the model does.")
        for input in missing:
            declared = input.shape or ()
            height, width = declared[1:] if len(declared) == 3 else size  # a mask may have a size of its own
            entry = _FROM_SIZE[input.name](height or size[0], width or size[1])
            rows = np.repeat(np.asarray(entry, input.dtype)[None], len(pictures) if pictures.ndim == 4 else 1, 0)
            filled[input.name] = rows[0] if len(declared) == rows.ndim - 1 else rows
        return filled

    def shared_with(self, reference: "Signature") -> "Signature":
        """A signature whose batches suit both models."""
        names = [sorted(input.name for input in side.inputs) for side in (self, reference)]
        if names[0] != names[1]:
            raise InputError(
                f"The model takes {listing(names[0])}, but the reference {listing(names[1])}. Give the model's original."
            )
        chosen = self if self.fixed_batch else reference
        folders = tuple(folder for side in (reference, self) if side.tokens for folder in side.tokens.folders)
        tokens = chosen.tokens and replace(chosen.tokens, folders=folders)
        return Signature(chosen.inputs, self.one_by_one or reference.one_by_one, tokens)

    def batch_size(self, wanted: int | None = None) -> int:
        if wanted is not None and wanted < 1:
            raise InputError(f"The batch size {wanted} is not positive. Give 1 or more.")
        elements = sum(math.prod(size or 224 for size in (input.shape or ())[1:]) for input in self.inputs)
        fitting = min(max(_BATCH_ELEMENTS // max(elements, 1), 1), _MAX_BATCH)
        if (tokens := self.tokens) and tokens.scores_tokens:
            logits = (tokens.length or _USUAL_TOKENS) * (tokens.vocabulary or _USUAL_VOCABULARY)
            fitting = min(fitting, max(_BATCH_LOGITS // logits, 1))
        return self.fixed_batch or (1 if self.one_by_one else wanted or fitting)

    def name_arrays(self, arrays: Mapping[str, Any], source: str) -> dict[str, Any]:
        """Pick each input's array by name. A lone array needs no name if the model has one input, or reads tokens.

        Inputs that follow from the tokens or from a picture's size may be absent, here and in the result.
        """
        if len(arrays) == len(self.inputs) == 1:
            return {self.inputs[0].name: next(iter(arrays.values()))}
        main = self.tokens.ids if self.tokens else self.picture and self.picture.name
        if main and len(arrays) == 1 and all(input.name not in arrays for input in self.inputs):
            arrays = {main: next(iter(arrays.values()))}
        optional = self.tokens.companions if self.tokens else _FROM_SIZE if self.picture else {}
        missing = [input for input in self.inputs if input.name not in arrays and input.name not in optional]
        if missing and self.tokens and self.tokens.ids in arrays:
            raise InputError(
                f"{source} has no array for the input {listing(missing, 3)}, which cannot be filled in from the tokens."
                " Give it with the token ids, in an .npz or from a script, named as the model names it."
            )
        if missing:
            raise InputError(
                f"{source} has no array for the input {missing[0]}: it has {listing(list(arrays)) or 'none'}."
                " Name each array as the model names its input, and the labels `labels`."
            )
        named = {input.name: arrays[input.name] for input in self.inputs if input.name in arrays}
        # A mask under another name must not be dropped in favour of one that is filled in.
        masks = [name for name in arrays if name not in named and "mask" in name.lower()]
        if masks and self.tokens and self.tokens.mask and self.tokens.mask not in named:
            raise InputError(f"{source} has {masks[0]}, but the model's mask is {self.tokens.mask}. Name it so.")
        return named


def is_pictures(shape: tuple[int, ...]) -> bool:
    """Whether it looks like a batch of pictures, with their colours first or last."""
    return len(shape) == 4 and min(shape[1], shape[3]) <= 4 < shape[2]


def pictures_among(inputs: Iterable[Array]) -> Array | None:
    """Return the first input that holds pictures, as [count, height, width, colours]. A lone one gets a batch axis."""
    arrays = list(inputs)
    arrays += [array[None] for array in arrays if array.ndim == 3 and 3 in array.shape[::2]]
    pictures = next((array for array in arrays if is_pictures(array.shape)), None)
    return pictures if pictures is None or pictures.shape[1] > 4 else pictures.transpose(0, 2, 3, 1)


def picture_size(inputs: Iterable[Array]) -> tuple[int, int] | None:
    """Return the height and width of the pictures among a batch's inputs, if there are any."""
    pictures = pictures_among(inputs)
    return None if pictures is None else (pictures.shape[1], pictures.shape[2])


def _input(scope: Scope, value: ValueInfoProto) -> Input:
    model, tensor = scope.model, value.type.tensor_type
    if not tensor.elem_type:
        raise InputError(f"{model.name}: the input {value.name} is not a tensor. Export the model with tensor inputs.")
    shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    scales = stored_scales(scope, value.name, "DequantizeLinear", "QLinear") if dtype in (np.int8, np.uint8) else ()
    single = ((float(scale.item()), int(zero.item())) for scale, zero in scales if scale.size == zero.size == 1)
    return Input(value.name, dtype, shape if tensor.HasField("shape") else None, next(single, None))
