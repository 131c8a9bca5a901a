"""Pretrained weights from the Hugging Face Hub. They are fetched outside the workers, whose caches start empty."""

from benchmarks.worker import WorkerError

RESNET = "timm/resnet18.a1_in1k"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GPT2 = "distilbert/distilgpt2"


def download(name: str) -> str:
    """The directory of a model's files."""
    try:
        from huggingface_hub import snapshot_download

        return snapshot_download(name, allow_patterns=["model.safetensors", "*.json", "*.txt"])
    except Exception as error:
        summary = str(error).strip().partition("\n")[0]
        raise WorkerError(f"cannot download {name}: {summary}") from None
