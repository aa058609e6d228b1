"""Attack success rates on other models."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from feint.metrics import Rate, format_percent


@dataclass(frozen=True, repr=False)
class TransferResult:
    """One model's column of the transfer matrix. A row is an attacked image or a universal perturbation.

    Attributes:
        model: The model's name.
        hits: The number of successes in each row.
        counts: The number of eligible images in each row: those that were not adversarial already.
        images: The number of evaluated images.
    """

    model: str
    hits: Tensor
    counts: Tensor
    images: int

    @property
    def rates(self) -> list[Rate]:
        """The success rate of each row."""
        return [Rate(*pair) for pair in zip(self.hits.tolist(), self.counts.tolist(), strict=True)]

    @property
    def rate(self) -> Rate:
        """The success rate over all rows."""
        return Rate(int(self.hits.sum()), int(self.counts.sum()), self.images)

    def __repr__(self) -> str:
        return f"<Transfer to {self.model}: {self.rate!r}>"


def get_transfer_figures(transfers: list[TransferResult]) -> dict[str, Any]:
    columns = [{"model": transfer.model, "success": transfer.rate} for transfer in transfers]
    return {"transfer": columns} if columns else {}


def describe_transfers(transfers: list[TransferResult]) -> str:
    rates = "; ".join(f"{format_percent(transfer.rate)} on {transfer.model}" for transfer in transfers)
    return f" Success by model: {rates}." if rates else ""
