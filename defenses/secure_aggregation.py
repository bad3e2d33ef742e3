"""Secure aggregation by Flower's SecAgg+ (Bell et al., 2020)."""

from pydantic import Field, field_validator

from fedsim import Masking, MaskingSettings, Training

# Flower's default. The 2^30 levels within it are 1.5e-8 apart.
_GRADIENT_RANGE = 8.0


class SecureAggregation(Masking):
    """Masks each update, so that the server learns only the mean of the round's."""

    # The largest size of an entry. None: 8 for a gradient, and 8 * `Training.travel` for a weight difference.
    clipping_range: float | None = Field(None, gt=0)
    # How many clients hold a share of each one's keys. In smaller rounds, all do.
    shares: int = Field(7, ge=3)

    @field_validator("shares")
    @classmethod
    def _is_odd(cls, shares: int) -> int:
        if shares % 2 == 0:
            raise ValueError("must be odd: a client shares with itself and as many on either side.")
        return shares

    def settings(self, training: Training) -> MaskingSettings:
        travel = training.travel if training.upload == "weights" else 1
        return MaskingSettings(
            clipping_range=self.clipping_range or _GRADIENT_RANGE * travel,
            max_weight=training.batch_size,
            shares=self.shares,
        )
