// Preloaded into the built worker to switch one protection off. The product has no such switch.
const { randomBytes } = require('node:crypto');
const { rmSync } = require('node:fs');
const { isMainThread } = require('node:worker_threads');

/** Fails if the method has been renamed, rather than leaving the protection on. */
function replace(owner, name, wrap) {
  if (typeof owner[name] !== 'function') throw new Error(`There is no ${name} to replace`);
  owner[name] = wrap(owner[name]);
}

const SWITCHES = {
  /** A retry of the agent loop remembers nothing. */
  journal() {
    const { Journal } = require('../../dist/activities/state/journal');
    replace(Journal, 'open', (open) => (folder, writer) => {
      for (const attempt of folder.numbered('journal'))
        rmSync(folder.path(`journal.${attempt}`), { force: true });
      return open.call(Journal, folder, writer);
    });
  },

  /** Each worker names commands in its own way, so it cannot find those that another started. */
  'command-ids'() {
    const { Lease } = require('../../dist/activities/state/lease');
    const salt = randomBytes(8).toString('hex');
    replace(
      Lease.prototype,
      'commandId',
      (commandId) =>
        function (label) {
          return commandId.call(this, `${label}/${salt}`);
        },
    );
  },

  /** Nothing cleans up after a terminated workflow. */
  reaper() {
    const { Reaper } = require('../../dist/workers/host/reaper');
    for (const sweep of ['sweepLeases', 'sweepSandboxes'])
      replace(Reaper.prototype, sweep, () => async () => undefined);
  },
};

if (isMainThread) SWITCHES[process.env.CHAOS_WITHOUT]();
