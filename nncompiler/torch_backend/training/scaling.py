"""The factor by which the loss is multiplied where gradients are float16, in which small ones would vanish."""

_FIRST, _SHRINKING, _PATIENCE = 2.0**16, 4, 2000


class LossScale:
    """A step whose gradients overflow is run again with less, so none is skipped. A long calm doubles it."""

    def __init__(self) -> None:
        self.value, self._calm = _FIRST, 0
        self._settled = self.value

    def settles(self, is_loss_finite: bool, is_norm_finite: bool) -> bool:
        """Whether the step that has just run stands."""
        if is_loss_finite and is_norm_finite:
            self._calm += 1
            self.value = self._settled = self.value * (1 if self._calm % _PATIENCE else 2)
            return True
        if not is_loss_finite or self.value <= 1:
            self.value = self._settled
            what = "gradients are" if is_loss_finite else "loss is"
            raise FloatingPointError(f"the {what} not finite in float16, so the step was not taken: try bf16")
        self.value, self._calm = self.value / _SHRINKING, 0
        return False
