"""Every threshold that a verdict rests on, each with its reason."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Policy:
    """`decide` takes one. Scoring reads `POLICY`, so raise `_SCORING_VERSION` after changing what it uses."""

    # What counts as a leak.

    false_alarm_rate: float = 0.002
    """The corrected p-value of a leak. An audit has several clients, and should rarely accuse a sound one."""
    text_factor: int = 4
    linking_factor: int = 10
    observer_factor: int = 2
    later_round_factor: int = 2
    """Each test has a fixed share of the false alarms, so no other test can take a leak away. Its p-value is
    multiplied: for an attack on text or tokens, for lineups, for an observer who is not the server, and in an
    attack's k-th round after its first by this times k squared. The default attacks add up to under 1%."""
    membership_shares: tuple[float, float, float] = (0.5, 0.35, 0.15)
    """How a test of membership divides its share: the whole ranking, its top, and the riskiest people."""
    fewest_batches: int = 4000
    """With fewer possible batches, even a perfect result may not reach that p-value. The next three apply."""
    rare_guess_p: float = 0.005
    """An attack that may know the client's records is believed from here. A batch of one allows no less."""
    nearly_whole_p: float = 0.02
    """Text that came back nearly whole needs only this uncorrected p-value."""
    above_noise_p: float = 5e-4
    """Members stand above the noise if the weakest lies this far out in the others' prediction interval."""
    luck_of_unique_token: tuple[float, float, int] = (0.02, 0.2, 5)
    """How often a token that no other record holds is in the batch by luck: the least that is assumed, the
    prior where the client's records tell little, and that prior's weight in records."""
    confirming_precision: float = 90
    """The truth bears out a certified token set from this precision on. Rounding can add a stray token."""

    # What a leak is called, and how it is counted.

    text_margins: Mapping[str, float] = field(
        default_factory=lambda: {"rougeL": 20, "nerr": 20, "best_rougeL": 35, "exact": 1}
    )
    """A leak is text, and not only words, if one of these scores is so many points above chance."""
    assumed_chance: Mapping[str, float] = field(
        default_factory=lambda: {
            "rougeL": 25,
            "nerr": 25,
            "best_rougeL": 40,
            "exact": 0,
            "token_recovery": 40,
        }
    )
    """Typical chance levels, for a client that has no other records to measure its own."""
    readable: float = 80
    """A record counts as read from this ROUGE-L on: at most one word in five is wrong."""
    false_positive_rate: float = 0.01
    """People count as confirmed where so many unused ones are accused too (Carlini et al., 2022)."""
    records_for_lineups: int = 30
    """Linking is tested from so many records on, since a third of them then cannot be tested as members."""
    smallest_lineup: int = 4
    """Among fewer values, a guess is right too often for 30 lineups to show anything."""

    # What rules out `no leak found`.

    sign_p: float = 0.01
    """A result this unlikely by chance is no leak yet, and no reassurance either."""
    weak_test_sign_p: float = 0.02
    """The same for a test of membership with few candidates, and for one person with many records."""
    noiseless_sign_p: float = 0.1
    """The same where no noise hides the update, since all of the signal is then still in it."""
    inverted_auc: float = 0.4
    """Scores whose whole interval lies below this run the wrong way, which tells members apart as well."""
    unlike_p: float = 0.005
    unlike_auc: float = 0.6
    """A test that never reads the update shows at this p-value and AUC that the comparison is unfair."""
    fewest_for_blind_test: int = 5
    """With fewer records on a side, that test cannot reach its p-value, and is left out."""
    claim_noise_factor: float = 3
    """A plug-in's noise may be so many times larger or smaller than its `allow_for` declares."""
    claim_slight_error: tuple[float, float] = (1e-2, 1e-3)
    """An error that needs no declaring, as a share of a tensor's typical entry and of the whole update's."""
    claim_fewest_entries: int = 32
    """Fewer entries than this say nothing about their order, or about noise that is missing."""

    # When an attack's failure counts.

    most_members: int = 300
    most_records: int = 1000
    """A test of membership scores a sample of at most so many members, and so many records on each side. Each
    costs a gradient, and 1,000 unused ones set a threshold for 1% within about half of it."""
    records_of_a_person: int = 10
    """Where not all records fit, a person is tested on so many, which leaves room for 100 people a side."""
    confidence: float = 0.95
    """Of an AUC's interval, and of the one-sided bound that `no leak found` states."""
    tolerated_auc: float = 0.7
    largest_auc_error: float = 0.1
    """A test of membership settles an update alone if it rules out this AUC with at most this standard
    error. Some 50 true and 50 unused records are enough for both."""
    working_auc: float = 0.9
    """A control of few records cannot be significant. It counts as a success from this AUC on."""
    noise_dominates: float = 0.9
    """From this share of an update's energy on, declared noise explains why an attack fails."""
    noise_confirms: float = 0.5
    """In someone else's app, declared noise must be more than this share, or something undeclared may be
    what stops the attacks."""

    # What contradicts a guarantee.

    refuting_p: float = 1e-4
    """A floor above the ceiling fails the run, so its level must almost never accuse a sound one."""
    words_margin: float = 20
    """A leak of words is more than a faint signal from so many points of token recovery above chance, and
    extraction from so many of 100 members more than of unused people."""

    def threshold_rank(self, others: int) -> int:
        """The place from the top of the unused score that comes nearest to `false_positive_rate`."""
        return max(1, round(self.false_positive_rate * (others + 1)))

    def true_false_alarm_rate(self, others: int) -> float:
        """How often a new unused person beats that score."""
        return self.threshold_rank(others) / (others + 1)


POLICY = Policy()
