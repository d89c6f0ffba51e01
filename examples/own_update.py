"""An update of your own: steps of a fixed length along a running mean of the gradient.

python -m pgtorch.train --optimizer own_update:Momentum --lr 0.3
"""


class Momentum:
    def __init__(self, lr=0.3, memory=0.9):
        self.lr, self.memory, self.velocity = lr, memory, 0.0

    def __call__(self, policy, record):
        self.velocity = self.memory * self.velocity + record.gradient
        policy.logits += self.lr * self.velocity / self.velocity.norm().clamp(min=1e-300)

    def state_dict(self):  # with these two, a run resumes bit for bit
        return {"velocity": self.velocity}

    def load_state_dict(self, state):
        self.velocity = state["velocity"]
