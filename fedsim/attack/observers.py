"""Every view of a run's captures, by its label, which is how a Ray task is told of one."""

from fedsim.attack.observer import Observer, Server
from fedsim.attack.released import Released
from fedsim.attack.whole_training import Fellow, FellowSums, ServerSums

_OBSERVERS: tuple[Observer, ...] = (Server(), ServerSums(), Fellow(), FellowSums(), Released())
BY_LABEL = {each.label: each for each in _OBSERVERS}
