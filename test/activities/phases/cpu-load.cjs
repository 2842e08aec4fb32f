// Preloaded into a worker, whose machine then seems idle, or full while the file CPUS_FULL exists.
// Other suites keep the real CPUs busy.
const { existsSync } = require('node:fs');
const os = require('node:os');

const times = { user: 0, nice: 0, sys: 0, irq: 0, idle: 0 };
os.cpus = () => {
  times[existsSync(process.env.CPUS_FULL) ? 'user' : 'idle'] += 500;
  return [{ times: { ...times } }];
};
