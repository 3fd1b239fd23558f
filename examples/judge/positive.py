"""A second opinion, from a sentiment classifier that shares nothing with the judge."""

from functools import cache

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@cache
def _classifier():
    from transformers import pipeline

    return pipeline("text-classification", MODEL, device="cpu")


def reward(completion: str) -> bool:
    return _classifier()(completion, truncation=True)[0]["label"] == "POSITIVE"
