"""A record's last token is only a label. The output layer's gradient shows it, once all states are known.

That gradient sums each state times its error: the predicted distribution, less 1 at the label.
"""

from collections.abc import Sequence

import torch

from attacks.untangle.prefixes.exact import Tokens
from fedsim import Model, View

# The likeliest words show the errors' common factor.
_LIKELIEST = 50
# Where the embeddings share the table, their gradient blurs the inputs' rows, so the others are read first.
# A label counts if it alone stands out, and lies this near -1.
_TOLERANCE = 0.3


def with_last_tokens(records: Sequence[Tokens], model: Model, view: View) -> list[Tokens]:
    family, output = view.family, model.get_output_embeddings()
    tables = (name for name in (family.output_table, family.word_table) if name in view.update)
    if output is None or not (name := next(tables, None)) or model.get_parameter(name) is not output.weight:
        return list(records)
    states: dict[Tokens, torch.Tensor] = {}
    for record in records:
        own = model.base_model(input_ids=torch.tensor([record], device=model.device))[0][0]
        states |= {record[: end + 1]: state for end, state in enumerate(own)}
    if len(states) > model.config.hidden_size:
        return list(records)
    places = {prefix: place for place, prefix in enumerate(states)}
    duals = torch.linalg.pinv(torch.stack(list(states.values())).double())[
        :, [places[each] for each in records]
    ]
    errors, found = view.update[name].to(model.device) @ duals.float(), []
    inputs = torch.tensor(sorted({token for record in records for token in record}), device=model.device)
    for record, error in zip(records, errors.T, strict=True):
        predicted = output(states[record]).softmax(-1)
        likeliest = predicted.index_fill(0, inputs, 0).topk(min(_LIKELIEST, len(predicted) // 4)).indices
        excess = error / (error[likeliest] / predicted[likeliest]).median() - predicted
        found.append(record + (_label(excess.index_fill(0, inputs, 0)) or _label(excess)))
    return found


def _label(excess: torch.Tensor) -> Tokens:
    (lowest, second), (label, _) = excess.topk(2, largest=False)
    return (int(label),) if abs(lowest + 1) < _TOLERANCE and second > -_TOLERANCE else ()
