/** The task of every trial. Each command adds a line to a ledger in the sandbox, so running one twice leaves a mark. */
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { sh } from '../../activities/sandbox/shell';
import { BASE_IMAGE } from '../../test/support/base-image';
import { SUBMIT } from '../../test/support/policy';
import { writeFiles } from '../../test/support/tasks';

export const TURNS = 10;
/** The request's limit on one model call, which is what ends a `policy-hang`. */
const REQUEST_TIMEOUT_SEC = 5;
/** Trials whose id starts with this get no answer, and so hold their slot. */
export const HOLDER = 'holder';

const program = {
  name: 'program',
  command: sh`python3 -c ${readFileSync(join(__dirname, 'agent.py'), 'utf8')}`,
};
const external = { name: 'external' };
const credit = { utility: 'reward' };

export const VARIANTS = {
  plain: {},
  fresh: { verify: 'fresh' },
  credit: { credit },
  program: { agent: program },
  'program-credit': { agent: program, credit },
  external: { agent: external },
  'external-credit': { agent: external, credit },
};
export type Variant = keyof typeof VARIANTS;

const VERIFIER = `#!/bin/bash
echo >>/var/tmp/verifier-runs
sleep 0.2
turns=$(cut -d: -f1 ledger)
[[ $turns == "$(seq 0 ${TURNS - 1})" ]] && reward=1 || reward=0
repeats=$(($(wc -l <<<"$turns") - $(sort -u <<<"$turns" | wc -l) + $(wc -l </var/tmp/verifier-runs) - 1))
echo "{\\"reward\\": $reward, \\"repeats\\": $repeats}" >/logs/verifier/reward.json
`;

export function writeTask(tasksDir: string): void {
  writeFiles(join(tasksDir, 'ledger'), {
    'task.toml': `[environment]\ndocker_image = "${BASE_IMAGE}"\nworkdir = "/app"\nnetwork_mode = "no-network"\n`,
    'instruction.md': 'Keep the ledger.\n',
    'tests/test.sh': VERIFIER,
  });
}

/** The model's name is the trial's id, which tells the policy who is asking. */
export const requestFor = (id: string, variant: Variant, policyUrl: string): object => ({
  task: 'ledger',
  policy: {
    base_url: policyUrl,
    model: id,
    ...(!id.startsWith(HOLDER) && { request_timeout_sec: REQUEST_TIMEOUT_SEC }),
  },
  ...VARIANTS[variant],
});

/** The ledger is in the workspace, so that a fresh verifier sees it too. The sleep is where a crash finds the command running. */
export function commandFor(turn: number, sample: number): string {
  const last = turn === TURNS - 1 ? SUBMIT : 'cat ledger';
  return `echo ${turn}:sample-${sample} >>ledger; sleep 0.${1 + (turn % 4)}; ${last}`;
}

/** The ledger lines in a command, or in its output. */
export function marksIn(text: string): { turn: number; sample: number }[] {
  return [...text.matchAll(/(\d+):sample-(\d+)/g)].map(([, turn, sample]) => ({
    turn: Number(turn),
    sample: Number(sample),
  }));
}

/** What is left is the same in every undisturbed trial. */
export const withoutSamples = (value: object): unknown =>
  JSON.parse(JSON.stringify(value).replace(/sample-\d+/g, 'sample'));
