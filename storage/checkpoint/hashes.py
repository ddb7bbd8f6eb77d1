"""The bytes of a tensor, and a hash of them."""

import torch
import xxhash

from .shards import local_of

_SKETCHED_VALUES = 2**16
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """A view of the tensor as integers of the same width."""
    return tensor.view(_INTEGERS[tensor.element_size()])


def hash_of(tensor: torch.Tensor) -> int:
    """For a sharded tensor, hashes only this rank's shard."""
    return xxhash.xxh3_64_intdigest(bytes_of(local_of(tensor)).cpu().numpy().data)


def digest_of(description: object) -> int:
    return xxhash.xxh3_64_intdigest(ascii(description).encode())


def checksum(tensor: torch.Tensor) -> int:
    """A wrapping sum of the bits. It is enough to compare ranks' copies, and runs on the tensor's device."""
    bits = bits_of(local_of(tensor))
    return int(bits.sum(dtype=bits.dtype))


def sketch_of(tensor: torch.Tensor) -> tuple[float, ...]:
    """The norm and three fixed random projections of a sample of the values.

    Two tensors' projections differ by about the distance between their samples.
    """
    flat = local_of(tensor).flatten()
    values = flat[:: flat.numel() // _SKETCHED_VALUES | 1].float().nan_to_num(0, 0, 0)
    generator = torch.Generator(values.device).manual_seed(0)
    signs = (torch.empty_like(values).bernoulli_(generator=generator) * 2 - 1 for _ in range(3))
    return float(values.norm()), *(float(values @ each) for each in signs)
