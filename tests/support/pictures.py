"""Pictures drawn on the spot, messages that carry them, and a tiny checkpoint that reads them."""

import base64
from io import BytesIO

import numpy as np
import transformers
from PIL import Image

from support.checkpoints import BOS, CONTEXT, EOS, VOCAB_SIZE, byte_tokenizer, random_model, randomise

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

IMAGE = 258
TILE_TOKENS = 16
_SPECIAL = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", "<user>"]
_SPECIAL += [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
# Like those of real image models, it knows only lists of parts.
_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def save_image_model(folder, family="Idefics3"):
    """Gives transformers' own float32 model. Tiles are 32 pixels wide, and at most 3 lie along an edge."""
    text_config = random_model().config.to_dict()
    assert (text_config["vocab_size"], text_config["max_position_embeddings"]) == (VOCAB_SIZE, CONTEXT)
    vision = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = getattr(transformers, f"{family}Config")(
        text_config=text_config,
        vision_config=vision | {"image_size": 32, "patch_size": 4},
        image_token_id=IMAGE,
        scale_factor=2,
    )
    model = getattr(transformers, f"{family}ForConditionalGeneration")(config)
    randomise(model, seed=0)
    model.generation_config = transformers.GenerationConfig(bos_token_id=BOS, eos_token_id=EOS)
    model.save_pretrained(folder)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(_SPECIAL, special_tokens=True)
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)
    sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
    transformers.Idefics3ImageProcessorPil(**sizes).save_pretrained(folder)
    return model.eval()


def reference_inputs(folder, tile_tokens, messages, images, **options):
    """What transformers' processor makes of the messages."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    images_in = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
    processor = transformers.Idefics3Processor(images_in, tokenizer, image_seq_len=tile_tokens)
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return processor(text=text, images=[images], return_tensors="pt", add_special_tokens=False, **options)


def noise(seed=0, size=(50, 30)):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8))


def data_url(image, kind="png", **options):
    file = BytesIO()
    image.save(file, kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def url_part(url, **options):
    return {"type": "image_url", "image_url": {"url": url, **options}}


def ask(*parts):
    """One user's message from texts, PIL images and finished parts."""

    def part(each):
        if isinstance(each, str):
            return {"type": "text", "text": each}
        return {"type": "image", "image": each} if isinstance(each, Image.Image) else each

    return [{"role": "user", "content": [part(each) for each in parts]}]
