"""Graph passes. Each maps a Program to a new one, and leaves its input as it was."""

from graphdrop.passes.fold_batch_norm import fold_batch_norm as fold_batch_norm
from graphdrop.passes.fold_constants import fold_constants as fold_constants
from graphdrop.passes.fold_constants import fold_weights as fold_weights
from graphdrop.passes.fold_scale import fold_scale as fold_scale
from graphdrop.passes.freeze_schedules import freeze_schedules as freeze_schedules
from graphdrop.passes.inference import optimize_for_inference as optimize_for_inference
from graphdrop.passes.inference import repeat_until_settled as repeat_until_settled
from graphdrop.passes.inference import trace_inference as trace_inference
from graphdrop.passes.inline_ops import inline_ops as inline_ops
from graphdrop.passes.insert_dropout import insert_dropout as insert_dropout
from graphdrop.passes.merge_chains import merge_reshapes as merge_reshapes
from graphdrop.passes.merge_chains import merge_scales as merge_scales
from graphdrop.passes.merge_chains import merge_transposes as merge_transposes
from graphdrop.passes.merge_duplicates import merge_duplicates as merge_duplicates
from graphdrop.passes.prune import prune as prune
from graphdrop.passes.remove_identities import remove_identities as remove_identities
from graphdrop.passes.set_dropout_rate import set_dropout_rate as set_dropout_rate
from graphdrop.passes.simplify_dropout import simplify_dropout as simplify_dropout
