import { expect, test } from '@jest/globals';
import { examine } from '../../../activities/phases/evidence';
import { DISK_FULL } from '../../../activities/sandbox/vitals';

const MB = 2 ** 20;

test.each([
  [49, undefined],
  [51, 'storage'],
])(
  "with the host's disk full, a first snapshot of 30 MB is no part of the %i that a sandbox holds",
  async (mb, ownLimit) => {
    const sandbox = {
      assertIntact: async () => {},
      hostTroubles: () => [DISK_FULL],
      diskUsage: async () => mb * MB,
    };
    const context = { readJournal: () => [{ type: 'snapshot', data: { tree: 'a', bytes: 30 * MB } }] };
    const task = { environment: { storageMb: 20 } };
    expect(await examine(sandbox, { task, context }, {})).toEqual({ host: [DISK_FULL], ownLimit });
  },
);
