"""Structured extraction into a Pydantic model."""

import datetime
import os

from openai import OpenAI
from pydantic import BaseModel, Field


class Booking(BaseModel):
    name: str
    date: datetime.date
    guests: int = Field(ge=1, le=12)


url = os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1")
client = OpenAI(base_url=url, api_key=os.environ.get("OPENAI_API_KEY", "unused"))
reply = client.chat.completions.parse(
    model="tooljig",
    messages=[{"role": "user", "content": "A table for 4 on 2027-03-14, please. My name is Ada."}],
    response_format=Booking,
    temperature=0,
)
print(repr(reply.choices[0].message.parsed))
