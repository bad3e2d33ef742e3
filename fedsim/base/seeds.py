"""Independent random streams from one seed."""

import hashlib
import json
import random
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import torch
from randomgen import AESCounter

# Where the 624 words of the Mersenne Twister lie in the state of torch's CPU generator, read as int64.
_TWISTER_WORDS = slice(3, 3 + 624)
# Entries of a tensor that get their noise from one key, and so on one thread.
_NOISE_BLOCK = 1 << 18


class Secret(int):
    """A seed too long to be guessed. The seeds and generators that come from it keep its strength."""


def private_seed(number: int) -> int:
    return Secret(number) if number.bit_length() > 64 else number


def derive_seed(seed: int, *purpose: str | int) -> int:
    """An independent seed.

    It has 63 bits, which any library takes, or is a Secret of 256 if `seed` is a Secret.

    Args:
        seed, purpose: Its parent, and texts or numbers that name it.
    """
    digest = _digest(seed, *purpose)
    return Secret(int.from_bytes(digest)) if isinstance(seed, Secret) else int.from_bytes(digest[:8]) >> 1


def secure_rng(seed: int, *purpose: str | int) -> np.random.Generator:
    """AES-128 in counter mode: no amount of its output gives the key or other output away."""
    return np.random.Generator(AESCounter(key=int.from_bytes(_digest(seed, "key", *purpose)[:16])))


class _SecretGenerator(torch.Generator):
    secret: Secret


def torch_generator(seed: int, device: torch.device | str = "cpu") -> torch.Generator:
    if not isinstance(seed, Secret):
        return torch.Generator(device).manual_seed(seed)
    generator = _SecretGenerator(device)
    generator.secret = seed
    generator.manual_seed(_short(seed))
    if generator.device.type == "cpu":
        _fill_state(generator, seed)
    return generator


def secure_rng_from(generator: torch.Generator) -> np.random.Generator:
    """A new cryptographic NumPy generator.

    It is as strong as the seed that `torch_generator` was given, on any device.

    Args:
        generator: The hook's.
    """
    drawn = torch.randint(1 << 62, (4,), generator=generator, device=generator.device)
    return secure_rng(getattr(generator, "secret", 0), *drawn.tolist())


def secure_normal(like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Standard normal noise from a cryptographic generator.

    The state of torch's own can be worked out from entries that hold nothing but noise, such as unused
    embedding rows, and the noise then subtracted.

    Args:
        like: Gives the shape, dtype and device.
        generator: The hook's.
    """
    values = secure_rng_from(generator).standard_normal(tuple(like.shape), dtype=np.float32)
    return torch.from_numpy(values).to(like)


def add_secure_noise(tensor: torch.Tensor, deviation: float, generator: torch.Generator) -> torch.Tensor:
    """A copy of `tensor` with Gaussian noise added, for a defense that reports an epsilon.

    One floating-point draw takes so few values that its last bits can betray what it was added to. As in
    Opacus's secure mode, each entry gets half the sum of four draws (Holohan and Braghin, 2021). They are
    cryptographic and in float64, and only the noisy result is rounded to the tensor's dtype.

    Args:
        tensor, deviation: The clipped sum, and the noise's standard deviation.
        generator: The hook's.
    """
    noisy = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)

    def add(block: torch.Tensor, rng: np.random.Generator) -> None:
        noise = rng.standard_normal((4, len(block))).sum(0) * (deviation / 2)
        block.copy_(torch.from_numpy(noise).add_(block))

    if deviation:
        blocks = noisy.view(-1).split(_NOISE_BLOCK)
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(add, blocks, [secure_rng_from(generator) for _ in blocks]))
    return noisy.to(tensor.device)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's global generators for one block.

    Args:
        seed: For dropout and initialisers.
    """
    # Saving a GPU's generator would start CUDA, which a run on the CPU must not need.
    with torch.random.fork_rng(
        devices=range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    ):
        # torch.manual_seed formats the call stack for each kind of accelerator, which takes milliseconds.
        (torch if torch.backends.cuda.is_built() else torch.default_generator).manual_seed(_short(seed))
        if isinstance(seed, Secret):
            _fill_state(torch.default_generator, seed)
        yield


@contextmanager
def seeded_numpy(seed: int) -> Iterator[None]:
    """Put `secure_rng` behind NumPy's global functions, which Flower draws its noise from, for one block."""
    before = np.random.mtrand.get_bit_generator()
    np.random.mtrand.set_bit_generator(secure_rng(seed, "numpy").bit_generator)
    try:
        yield
    finally:
        np.random.mtrand.set_bit_generator(before)


@contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch for one block."""
    before = random.getstate()
    random.seed(seed)
    try:
        with seeded(seed), seeded_numpy(seed):
            yield
    finally:
        random.setstate(before)


def _digest(*parts: str | int) -> bytes:
    return hashlib.sha256(json.dumps(parts).encode()).digest()


def _short(seed: int) -> int:
    return derive_seed(int(seed), "short") if isinstance(seed, Secret) else seed


def _fill_state(generator: torch.Generator, seed: Secret) -> None:
    """`manual_seed` keeps 32 bits of a seed on the CPU, few enough to try them all."""
    state = generator.get_state()
    words = state.view(torch.int64)[_TWISTER_WORDS]
    words.copy_(torch.from_numpy(secure_rng(seed, "state").integers(1 << 32, size=len(words))))
    generator.set_state(state)
