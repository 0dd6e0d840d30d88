"""Which way a monitored value gets better, where its name leaves no doubt."""

import re

_WORD = r"[a-z]+\d*|\d+"
_CAMEL_JOINT = r"(?<=[a-z]{2})(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})"
_SCORE = (
    r"(val|test|train)?(b?acc|accuracy|auc|auroc|auprc|aupr|rocauc|precision|recall|specificity|sensitivity"
    r"|m?iou|jaccard|m?dice|m?ap|(sacre)?bleu|rouge(l|lsum)?|meteor|cider|psnr|(ms)?ssim|ndcg|mrr|mcc|kappa|reward"
    r"|pearsonr?|spearmanr?|fbeta|fscore|fmeasure|top)\d*|f1|f2|r2"
)
# A word that turns a score round, or makes it part of a cost: "dice_loss", "neg_acc", "one_minus_iou".
_COST = (
    r".*loss(es)?\d*|err(ors?)?\d*|neg(ative)?|minus|inv(erse)?|[rn]?mse|mae|mape|nll|b?ce|entropy|focal|l[12]|cost"
    r"|penalty|gap|drop|diff(erence)?|delta|dist(ance)?|std|var(iance)?|regret|miss(es)?|time|eer|kld?|reg"
)


def default_mode(monitor: str | None) -> str:
    """Return "max" for a name that is plainly a score, such as "val_acc" or "val/mIoU", and else "min"."""
    name = re.sub(_CAMEL_JOINT, "_", (monitor or "").replace("IoU", "Iou")).lower()
    words = re.findall(_WORD, name)
    is_score = any(re.fullmatch(_SCORE, word) for word in words if word != "top")
    is_turned = any(re.fullmatch(_COST, word) for word in words) or re.search(r"(^|[/_ ])1?-|^1_", name)
    return "max" if is_score and not is_turned else "min"
