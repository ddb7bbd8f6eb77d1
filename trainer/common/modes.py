"""Records each module's training mode, to restore it after a call to eval()."""

import torch


class Modes:
    def __init__(self, model: torch.nn.Module) -> None:
        self._modes = [(module, module.training) for module in model.modules()]

    def restore(self) -> None:
        # Through train(), because a module may do more there, such as unmerging LoRA's weights.
        for module, training in self._modes:
            if module.training != training:
                module.train(training)
