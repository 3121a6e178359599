"""Requests like those that people send, for measuring speculation. They were written for this benchmark."""

EDITING = [
    """Rename the variable `n` to `count` in this function. Reply with the whole function and nothing else.

```python
def summarize_catch(landings):
    totals = {}
    n = 0
    for boat, species, kilograms in landings:
        if kilograms <= 0:
            raise ValueError(f"{boat} reported {kilograms} kg of {species}")
        totals[species] = totals.get(species, 0) + kilograms
        n += 1
    return {"landings": n, "totals": totals}
```""",
    """Correct the spelling mistakes in this notice. Reply with the corrected notice only.

The north quay will be closed from Monday untill Thursday while the old timber fenders are replaced. \
Boats that normaly berth there should use the pontoon beside the ice plant, where fresh water and power \
are availible. Skippers who need the crane must book it at the harbour office a day in advance.""",
]

EXTRACTION = [
    """Extract every order from this email as a JSON list of objects with the keys "customer", "item" and \
"delivery_address".

Hi Tom, two orders came in overnight. The Mariners Arms Hotel wants twelve boxes of smoked mackerel fillets, \
delivered to 14 Lighthouse Road, Port Ellery. Greenfield Primary School asked for forty kilograms of frozen \
haddock portions, delivered to 3 Orchard Lane, Upper Wenlow. Thanks, Ingrid""",
    """Quote, word for word, the sentences of this report that mention the pump.

The vessel left port at six with a crew of four. Shortly after noon the bilge pump began to run without \
stopping, and the engineer went below to look for a leak. The weather stayed calm all day. He found that the \
float switch of the pump had been jammed by a piece of rope, and freed it within ten minutes. The catch was \
landed at eight.""",
]

CHAT = [
    "Why do herring swim in shoals? Explain it to someone who knows no biology.",
    "I have a job interview tomorrow and I am nervous. How should I prepare tonight?",
]

CROWD = [
    f"Give me some advice on {topic}."
    for topic in (
        *("baking bread", "learning Spanish", "buying a bicycle", "sleeping better", "saving money"),
        *("growing tomatoes", "writing a speech", "training a puppy", "moving house", "running a race"),
        *("painting a room", "taking photographs", "studying for exams", "camping", "making tea", "chess"),
    )
]
