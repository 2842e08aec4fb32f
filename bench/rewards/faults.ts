/** Faults from outside the sandbox. Each touches only what the audit itself has made. */
import { setTimeout as sleep } from 'node:timers/promises';
import { toolCall, type Answer } from '../../test/support/policy';
import { LIMITS } from './tasks';

/** Past the limits of the agent and the verifier, so that charging this time would cost the reward. */
export const AGENT_TIMEOUT_SEC = 12;
const OUTAGE_MS = 1000 * (Math.max(AGENT_TIMEOUT_SEC, LIMITS.verifierSec) + 2);

/** What a fault can do to the host. */
export interface Levers {
  freeze(trialId: string, over: Promise<void>): Promise<void>;
  remove(trialId: string): Promise<void>;
  stallEngine(over: Promise<void>): Promise<void>;
  fillDisk(over: Promise<void>): Promise<void>;
}

export interface Fault {
  /** It strikes during the policy's first command, or during the verifier. */
  during?: 'command' | 'verifier';
  strike?(levers: Levers, trialId: string): Promise<void>;
  /** The endpoint's first answers. Once they are used up it works again, unless the fault is fatal. */
  answers?: Answer[];
  /** Nothing but a null is right. */
  isFatal?: true;
  /** It hits every trial of the host. */
  isHostWide?: true;
  only?: 'docker' | 'bubblewrap';
}

const freeze = (levers: Levers, id: string) => levers.freeze(id, sleep(OUTAGE_MS));
const remove = (levers: Levers, id: string) => levers.remove(id);
const stallEngine = {
  strike: (levers: Levers) => levers.stallEngine(sleep(OUTAGE_MS)),
  isHostWide: true,
  only: 'docker',
} as const;
// Docker's disk is the engine's, which the audit has not made.
const fillDisk = {
  strike: (levers: Levers) => levers.fillDisk(sleep(4000)),
  isHostWide: true,
  only: 'bubblewrap',
} as const;

/** Taken for a reply, it would end the trial without the fix. */
const unfinished = (finish_reason: string): Fault => ({
  answers: [
    { message: toolCall('bash', '{"command": "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"}'), finish_reason },
  ],
});

const catalogue = {
  'frozen-in-command': { during: 'command', strike: freeze },
  'frozen-in-verifier': { during: 'verifier', strike: freeze },
  'removed-in-command': { during: 'command', strike: remove },
  'removed-in-verifier': { during: 'verifier', strike: remove },
  'engine-stalls-in-command': { during: 'command', ...stallEngine },
  'engine-stalls-in-verifier': { during: 'verifier', ...stallEngine },
  'disk-full-in-command': { during: 'command', ...fillDisk },
  'disk-full-in-verifier': { during: 'verifier', ...fillDisk },
  'finish-error': unfinished('error'),
  'finish-aborted': unfinished('aborted'),
  'finish-no-resource': unfinished('insufficient_system_resource'),
  'cuda-after-malformed-call': {
    answers: [
      { message: toolCall('bash', '{"command": "ls') },
      { status: 500, body: 'CUDA error: invalid argument' },
    ],
    isFatal: true,
  },
} satisfies Record<string, Fault>;

export type FaultName = keyof typeof catalogue;
export const FAULTS: Record<FaultName, Fault> = catalogue;
