"""A Lightning module. Needs the `examples` extra."""

import lightning
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bayesnn as bnn
from bayesnn.data.mnist import load_images


class Classifier(lightning.LightningModule):
    def __init__(self, num_data):
        super().__init__()
        plain = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
        self.model, self.num_data = bnn.bayesianize(plain, init_std=0.01), num_data

    def training_step(self, batch):
        x, y = batch
        nll = nn.functional.cross_entropy(self.model(x), y)
        self.log_dict({"nll": nll, "kl": self.optimizers().kl})
        return nll

    def validation_step(self, batch):
        x, y = batch
        prediction = bnn.predict(self.model, x, num_samples=8)
        self.log("val_accuracy", (prediction.probs.argmax(1) == y).float().mean())

    def configure_optimizers(self):
        return bnn.ELBOAdam(self.model, self.num_data, lr=5e-3)


if __name__ == "__main__":
    lightning.seed_everything(0)
    train, test = (TensorDataset(*load_images("mnist-sample", part)) for part in ("train", "test"))
    trainer = lightning.Trainer(max_epochs=3, logger=False, enable_checkpointing=False)
    trainer.fit(Classifier(len(train)), DataLoader(train, 128, shuffle=True), DataLoader(test, 500))
    print(f"Accuracy on mnist-sample: {trainer.callback_metrics['val_accuracy']:.1%}")
