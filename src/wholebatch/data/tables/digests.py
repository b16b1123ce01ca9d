"""A hash of Arrow values that does not depend on how they are stored. Runs record it, so it must never change."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

_ROWS = 1024

_Place = tuple[str, ...]


def digest(table: pa.Table) -> bytes:
    """The same for any chunks, metadata, order of columns, and width of numbers and offsets."""
    streams: dict[_Place, Any] = defaultdict(hashlib.sha256)
    for batch in table.to_batches(_ROWS):
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            for place, content in _streams(column, (name,)):
                streams[place].update(content)
    return hashlib.sha256(json.dumps(sorted((place, x.hexdigest()) for place, x in streams.items())).encode()).digest()


def rows_hash(dataset: Any) -> str:
    """Of the rows of a `datasets.Dataset`."""
    return digest(dataset.with_format("arrow")[:]).hex()


def _streams(array: pa.Array, place: _Place) -> Iterator[tuple[_Place, Any]]:
    """Flat pieces of the array. Those of two arrays, joined place by place, are those of the joined arrays."""
    kind, types = array.type, pa.types
    if isinstance(array, pa.ExtensionArray | pa.DictionaryArray):
        yield from _streams(array.dictionary_decode() if types.is_dictionary(kind) else array.storage, place)
        return
    if not len(array):
        return
    yield (*place, "valid"), _numbers(array.is_valid(), "u1")
    if array.null_count == len(array):
        return
    array = array.drop_null() if array.null_count else array
    if types.is_struct(kind):
        children = dict(zip((field.name for field in kind), array.flatten(), strict=True))
        if children.keys() == {"bytes", "path"} and types.is_string(children["path"].type):
            # The folder of an image is wherever `datasets` unpacked it.
            children["path"] = pc.replace_substring_regex(children["path"], r"^.*[/\\]", "")
        for name, child in children.items():
            yield from _streams(child, (*place, "field", name))
    elif types.is_map(kind):
        yield from _streams(array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))), (*place, "map"))
    elif types.is_nested(kind):
        yield (*place, "lengths"), _numbers(pc.list_value_length(array), "<i8")
        yield from _streams(pc.list_flatten(array), (*place, "items"))
    elif types.is_floating(kind):
        yield (*place, "floats"), _numbers(array, "<f8")
    elif types.is_integer(kind) or types.is_boolean(kind):
        yield (*place, "integers"), _numbers(array, "<i8")
    elif types.is_temporal(kind):
        yield (*place, "times"), _numbers(array.view(pa.int64() if kind.bit_width == 64 else pa.int32()), "<i8")
    else:
        array = (array.cast(pa.string()) if types.is_decimal(kind) else array).cast(pa.large_binary())
        _, offsets, content = array.buffers()
        ends = memoryview(offsets)[: 8 * (array.offset + len(array) + 1)].cast("q")
        yield (*place, "lengths"), _numbers(pc.binary_length(array), "<i8")
        yield (*place, "bytes"), memoryview(content or b"")[ends[array.offset] : ends[-1]]


def _numbers(array: pa.Array, dtype: str) -> Any:
    return array.to_numpy(zero_copy_only=False).astype(dtype)
