import torch
from transformers import AutoModelForCausalLM

from decoding.job import Job
from decoding.model.description import describe_model
from decoding.model.load import ModelLoader
from decoding.model.settings import ModelSettings
from decoding.sampling import Sampling
from tests.models import GRANITE, generate, make_engine, run_jobs

QUESTIONS = ["Repeat three times: the tide turns at noon.", "Name a river in Peru."]


def test_greedy_output_in_fp32_equals_transformers():
    settings = ModelSettings(GRANITE, "cpu", "float32")
    description = describe_model(settings)
    prompts = [
        description.tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)[
            "input_ids"
        ]
        for text in QUESTIONS
    ]
    engine = make_engine(ModelLoader(settings).load_model(), description.build_vocabulary(), pool_bytes=2**26)

    results = run_jobs(engine, [Job(prompt, 24, Sampling(temperature=0)) for prompt in prompts])

    reference = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    assert [result.token_ids for result in results] == [generate(reference, prompt, 24) for prompt in prompts]
    assert results[1].num_cached_tokens > 0
