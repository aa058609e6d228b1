"""Components that a user could write, on feint's public names only."""

import torch

import feint


class L1(feint.ThreatModel):
    """The L1 ball, with only the four abstract methods. The projection onto the ball and [0, 1] is exact."""

    def compute_norm(self, delta):
        return delta.abs().sum((1, 2, 3))

    def project_perturbation(self, delta, eps, images):
        headroom = torch.where(delta > 0, 1 - images, images)

        def shrink(threshold):
            return (delta.abs() - threshold[:, None, None, None]).clamp_min(0).minimum(headroom)

        lower, upper = torch.zeros_like(eps), delta.abs().amax((1, 2, 3))
        for _ in range(24):
            middle = (lower + upper) / 2
            is_inside = self.compute_norm(shrink(middle)) <= eps
            lower, upper = lower.where(is_inside, middle), middle.where(is_inside, upper)
        return delta.sign() * shrink(upper)

    def compute_steepest_direction(self, gradient):
        flat = gradient.flatten(1)
        index = flat.abs().argmax(1, keepdim=True)
        return torch.zeros_like(flat).scatter(1, index, flat.gather(1, index).sign()).reshape(gradient.shape)

    def sample_perturbation(self, shape, generator):
        values = torch.randn(shape, generator=generator)
        return values / self.compute_norm(values)[:, None, None, None]


class WeightedLinf(feint.ThreatModel):
    """Each pixel may change by `eps` times its entry of the `[C, H, W]` weights."""

    def __init__(self, weights):
        self.weights = weights

    def compute_norm(self, delta):
        return (delta / self.weights).abs().amax((1, 2, 3))

    def project_perturbation(self, delta, eps, images):
        bound = eps.view(-1, 1, 1, 1) * self.weights
        return (images + delta.clamp(-bound, bound)).clamp(0, 1) - images

    def compute_steepest_direction(self, gradient):
        return gradient.sign() * self.weights

    def sample_perturbation(self, shape, generator):
        return (2 * torch.rand(shape, generator=generator) - 1) * self.weights


class TextbookPGD:
    """Projected gradient ascent on the criterion's margin."""

    def __init__(self, steps=10):
        self.steps = steps

    def generate_candidates(self, problem, tracker):
        delta = torch.zeros_like(problem.images)
        step_size = 2.5 / self.steps * problem.eps[:, None, None, None]
        for _ in range(self.steps):
            _, gradient = problem.compute_input_gradient(problem.images + delta)
            direction = problem.threat_model.compute_steepest_direction(gradient)
            delta = problem.project_perturbation(delta + step_size * direction)
        tracker.submit_candidates(problem.images + delta, problem.indices)


class LogitAbove:
    """A criterion with per-sample data: the logit of each sample's class exceeds its threshold."""

    def __init__(self, classes, thresholds):
        self.classes, self.thresholds = classes, thresholds

    def __getitem__(self, indices):
        return LogitAbove(self.classes[indices], self.thresholds[indices])

    def compute_margin(self, outputs):
        return outputs.gather(1, self.classes[:, None])[:, 0] - self.thresholds
