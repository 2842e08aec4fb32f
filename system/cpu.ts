import { cpus } from 'node:os';

const LOOK_MS = 100;
/** The share of all CPU time that is left idle on a machine that is full. */
const FULL_BELOW = 0.05;

function ticks(): { idle: number; all: number } {
  const sum = { idle: 0, all: 0 };
  for (const { times } of cpus()) {
    sum.idle += times.idle;
    sum.all += times.idle + times.user + times.nice + times.sys + times.irq;
  }
  return sum;
}

/** Notes when this machine's CPUs are all busy, and calls `ring` once they have been for `limitMs` on end. */
export class CpuWatch {
  private readonly spells: { from: number; to: number }[] = [];
  private readonly timer: NodeJS.Timeout;

  constructor(limitMs: number, ring: () => void) {
    let [last, lookedAt] = [ticks(), Date.now()];
    this.timer = setInterval(() => {
      const [now, to] = [ticks(), Date.now()];
      if (now.idle - last.idle < FULL_BELOW * (now.all - last.all)) {
        const from = this.spells.at(-1)?.to === lookedAt ? (this.spells.pop()?.from ?? lookedAt) : lookedAt;
        this.spells.push({ from, to });
        if (to - from >= limitMs) ring();
      }
      [last, lookedAt] = [now, to];
    }, LOOK_MS);
  }

  fullMsSince(time: number): number {
    return this.spells.reduce((sum, { from, to }) => sum + Math.max(to - Math.max(from, time), 0), 0);
  }

  stop(): void {
    clearInterval(this.timer);
  }
}
