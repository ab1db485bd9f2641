"""The general path: each root-to-leaf sequence in a row of its own, through the model's own attention."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from surefoot.batch import ModelInput
from surefoot.models.backbone import Backbone, DecoderOutput
from surefoot.models.patches import rope


def forward_padded(
    backbone: Backbone, model_input: ModelInput, router: bool, logits: bool, as_sampled: bool
) -> DecoderOutput:
    """Runs the sequences as a padded batch, and returns the outputs that predict the targets.

    If `as_sampled`, a token's output is what it was when the token was the last, before the sequence grew.
    """
    sequences = list(model_input.sequences)
    rows = model_input.sequence_ids  # [loss tokens]
    columns = model_input.positions[model_input.logit_indices]  # [loss tokens]
    threshold = rope.long_rope_threshold(backbone.text_config)
    if as_sampled and threshold:
        # A long sequence's early tokens were sampled under LongRoPE's short factors, so they get a short row too.
        for row, sequence in enumerate(model_input.sequences):
            if len(sequence) > threshold:
                rows = rows.masked_fill((rows == row) & (columns < threshold), len(sequences))
                sequences.append(sequence[:threshold])
    output = forward_rows(backbone, model_input, sequences, router, logits)
    return output.select(rows * max(map(len, sequences)) + columns)


def forward_rows(
    backbone: Backbone,
    model_input: ModelInput,
    sequences: Sequence[np.ndarray],
    router: bool = False,
    logits: bool = False,
) -> DecoderOutput:
    """Runs the sequences padded on the right, and returns the output for each cell of [sequences x longest]."""
    rows = [torch.as_tensor(sequence, device=backbone.device) for sequence in sequences]
    indices = pad_sequence(rows, batch_first=True, padding_value=-1)  # [sequences, longest]
    is_token = indices >= 0
    embedded = backbone.embed(model_input.tokens, model_input.positions, model_input.images)
    options = {"attention_mask": is_token.long()}
    if embedded.positions.ndim > 1:
        options["position_ids"] = embedded.positions[indices].permute(2, 0, 1)  # [3, sequences, longest]
    elif rope.length_threshold(backbone.text_config):
        options["position_ids"] = is_token.cumsum(1) - 1  # Padding must not lengthen a row.
    backbone.with_default_attention()
    return backbone.run_decoder(embedded.inputs[indices], router, logits, **options)
