"""A seeded, synthetic corpus with the schema of the FedAttack benchmark. See docs/corpus.md."""

from fedsim.data.synthetic.corpus import DOMAINS, generate

__all__ = ["DOMAINS", "generate"]
