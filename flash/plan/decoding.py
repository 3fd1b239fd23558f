"""How many tokens vLLM decodes for each call of its scheduler."""

from flash.plan.settings import Setting

STRIDE = 8
# Above this, an H100 takes longer over a token than vLLM takes to schedule the next.
SMALL_MODEL_PARAMETERS = 2_500_000_000


def decode_stride(parameters: int) -> Setting[int]:
    if parameters > SMALL_MODEL_PARAMETERS:
        return Setting(1, "this model's tokens take longer to compute than to schedule")
    return Setting(STRIDE, "a small model's tokens take longer to schedule than to compute")
