import { cpus } from 'node:os';

const LOOK_MS = 500;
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

/** Calls `ring` once this machine's CPUs have all been busy for `ms` on end. The function that it gives ends the watch. */
export function whenCpusFull(ms: number, ring: () => void): () => void {
  let [last, fullMs] = [ticks(), 0];
  const timer = setInterval(() => {
    const now = ticks();
    fullMs = now.idle - last.idle < FULL_BELOW * (now.all - last.all) ? fullMs + LOOK_MS : 0;
    last = now;
    if (fullMs >= ms) ring();
  }, LOOK_MS);
  return () => clearInterval(timer);
}
