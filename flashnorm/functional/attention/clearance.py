"""Whether `"auto"` may take the attention kernels for a call, by what `verify` has recorded on a Blackwell."""

from typing import NamedTuple

from torch import Tensor

from flashnorm.attention import families
from flashnorm.attention.call import Call
from flashnorm.functional.attention import composed
from flashnorm.runtime import trust
from flashnorm.spec import AttentionOptions, Packing


class Race(NamedTuple):
    """The names under which the record knows a call."""

    kernels: str
    shapes: str


_SHORT = Race(families.SHORT, "any")


def _race(call: Call, resident: bool, few_queries: bool) -> Race:
    family, size = families.on_blackwell(call, resident, few_queries), max(call.q.shape[-1], call.v.shape[-1])
    width = "large" if families.has_large_heads(call) else "64" if size <= 64 else "128"
    shapes = "few queries" if few_queries else "masked" if call.masked else "unmasked"
    return Race(f"{family}-{width}", shapes)


def race_of(call: Call) -> Race:
    if families.is_short(call):
        return _SHORT
    resident = bool(families.is_resident(call))
    return _race(call, resident, not resident and families.has_few_queries(call))


def is_trusted(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None) -> bool:
    """Kernels that passed must also have won their race, unless no peer could take the call. The race is without
    dropout, which the peers that win it do not have."""
    index = q.get_device()
    if trust.allows_all(index):
        return True
    call = Call.of(q, k, v, options, packing)
    must_win = options.dropout_p == 0 and composed.has_peer(q, k, v, options, packing)

    def is_open(race: Race) -> bool:
        return trust.allows(index, race.kernels, race.shapes if must_win else None)

    # Looking at the lengths puts guards on a graph, which are needless where all lengths get the same answer.
    at_any_length = (False, False), (False, not families.has_large_heads(call)), (families.may_be_resident(call), False)
    answers = [is_open(_race(call, *regime)) for regime in at_any_length]
    answers += [is_open(_SHORT)] * families.may_be_short(call)
    return answers[0] if all(answers) or not any(answers) else is_open(race_of(call))
