"""The tagger's model in the loop that one would write with timm and torchvision."""

import contextlib
import io
import itertools

import torch
from PIL import Image
from timm.loss import AsymmetricLossMultiLabel
from timm.utils import ModelEmaV3
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import transforms as T

import train_tagger
from common import distributed
from common.methods.tagger.data import read_training_data
from tests.benchmarks.steps import Stopwatch, mark_the_bare_model, seconds_each, workers_for


class Photos(Dataset):
    def __init__(self, labels, side):
        self.labels = labels
        self.transform = T.Compose([T.Resize((side, side)), T.RandAugment(), T.ToTensor()])

    def __len__(self):
        return len(self.labels.paths)

    def __getitem__(self, index):
        tags = torch.from_numpy(self.labels.multi_hot(index)).float()
        return self.transform(Image.open(self.labels.paths[index]).convert("RGB")), tags


def time_usual_loop(flags, device, warm_up, steps):
    torch.set_num_threads(1)
    args, on_gpu = train_tagger.parse_args(flags), device == "cuda"
    args.resume_from = None
    with contextlib.redirect_stdout(io.StringIO()):
        labels = read_training_data(args, None)[0]
    photos = Photos(labels, args.image_size)
    options = {"batch_size": args.batch_size, "sampler": RandomSampler(photos, num_samples=10**6)}
    workers = {"num_workers": workers_for(device), "multiprocessing_context": "fork"}
    loader = DataLoader(photos, pin_memory=on_gpu, **workers, **options)
    torch.backends.cudnn.benchmark = True
    has_bf16 = not on_gpu or torch.cuda.is_bf16_supported(including_emulation=False)
    half = torch.bfloat16 if has_bf16 else torch.float16
    scaler = torch.amp.GradScaler(device, enabled=not has_bf16)

    watch = Stopwatch(device)
    mark_the_bare_model(watch)
    model = train_tagger.Tagger(args, labels.tags).to(device)  # it normalises the images itself
    ema = ModelEmaV3(model, decay=args.ema)
    distributed.wrap(model)  # for the marks alone
    criterion = AsymmetricLossMultiLabel(gamma_neg=4, gamma_pos=0, clip=0.05)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, weight_decay=args.weight_decay)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, args.lr, total_steps=1000)
    losses = []
    for done, (images, tags) in enumerate(itertools.islice(loader, warm_up + steps)):
        if done == warm_up:
            watch.restart("inputs")
        with torch.autocast(device, half, enabled=on_gpu):
            logits = model(images.to(device))
        loss = criterion(logits.float(), tags.to(device)) / len(images)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), args.max_grad_norm)
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        ema.update(model)
        losses.append(loss.item())
        watch.switch("run")
    loading = seconds_each(iter(DataLoader(photos, **options)), max(8, 64 // args.batch_size))
    return watch.timing(steps, loading, args.batch_size)
