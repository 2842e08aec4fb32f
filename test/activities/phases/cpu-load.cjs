// Preloaded into a worker, whose machine then seems idle, or full while the file CPUS_FULL exists.
// Each look at a full machine adds a byte to CPUS_FULL.looks. Other suites keep the real CPUs busy.
const { appendFileSync, existsSync } = require('node:fs');
const os = require('node:os');

const times = { user: 0, nice: 0, sys: 0, irq: 0, idle: 0 };
os.cpus = () => {
  const isFull = existsSync(process.env.CPUS_FULL);
  times[isFull ? 'user' : 'idle'] += 500;
  if (isFull) appendFileSync(`${process.env.CPUS_FULL}.looks`, '.');
  return [{ times: { ...times } }];
};
