from coati.strategies import Loss


def LikelihoodLoss(tokens):
    """SFT's loss, for tests that drive an engine themselves."""
    return lambda log_probs, batch: Loss(-log_probs.sum() / tokens)
