"""What a healthy GPU does and the pretend one does not: draw its own random numbers, and round otherwise."""

import torch
from torch.overrides import TorchFunctionMode

RANDOM = ("rand", "normal", "uniform", "bernoulli", "dropout", "scaled_dot_product_attention")


class OwnRandomness(TorchFunctionMode):
    """Enter it inside `pretend_gpu`."""

    def __init__(self, seed):
        super().__init__()
        self.state = torch.default_generator.clone_state().manual_seed(seed).get_state()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.__name__
        if not name.startswith((*RANDOM, "linear")):
            return func(*args, **kwargs)
        device = kwargs.get("device") or getattr(args[0] if args else None, "device", "cpu")
        if torch.device(device).type != "cuda":
            return func(*args, **kwargs)
        if name == "linear":
            return func(*args, **kwargs) * (1 + 2**-23)
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self.state)
            drawn = func(*args, **{key: value for key, value in kwargs.items() if key != "generator"})
            self.state = torch.get_rng_state()
        return drawn
