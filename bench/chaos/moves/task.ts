/** The task of trials that move. Its reward depends on which draws were kept, on files outside the workspace, and on a process. */
import { join } from 'node:path';
import { BASE_IMAGE } from '../../../test/support/base-image';
import { SUBMIT } from '../../../test/support/policy';
import { writeFiles } from '../../../test/support/tasks';
import { TURNS } from '../task';

/** The turn that gives the answer. */
export const ANSWER_TURN = 7;
export const VERIFIER_MARK = '/var/tmp/verifier-runs';
const COPY = '/opt/ledger';
const DAEMON = 'sleep 9999';

interface Terms {
  checkpoints: { every_turns: number; max_moves?: number; max_dropped_turns?: number };
  verify?: 'fresh';
  credit?: object;
  /** The turn that starts a process, and the one that ends it. */
  daemon?: { from: number; to: number };
}

const checkpoints = { every_turns: 1 };

export const VARIANTS = {
  plain: { checkpoints },
  fresh: { checkpoints, verify: 'fresh' },
  credit: { checkpoints, credit: { utility: 'reward' } },
  'brief-process': { checkpoints, daemon: { from: 2, to: 5 } },
  'lasting-process': { checkpoints, daemon: { from: 7, to: Infinity } },
  'fresh-process': { checkpoints, verify: 'fresh', daemon: { from: 7, to: Infinity } },
  tight: { checkpoints: { every_turns: 5, max_moves: 1, max_dropped_turns: 2 } },
} satisfies Record<string, Terms>;
export type Variant = keyof typeof VARIANTS;

export const termsOf = (variant: Variant): Terms => VARIANTS[variant];

/** Whether the agent has a process running as this turn begins. */
export function hasProcessAt(variant: Variant, turn: number): boolean {
  const { daemon } = termsOf(variant);
  return daemon !== undefined && daemon.from < turn && turn <= daemon.to;
}

/** Whether the verifier looks for that process. */
export const endsInexact = (variant: Variant): boolean =>
  hasProcessAt(variant, TURNS) && termsOf(variant).verify !== 'fresh';

// The sleep is where a fault finds it running. The sum tells which draws' files it saw.
const VERIFIER = `#!/bin/bash
echo >>${VERIFIER_MARK}
sleep 1
turns=$(cut -d: -f1 ledger)
reward=0
[[ $turns == "$(seq 0 ${TURNS - 1})" && $(<answer) == right ]] &&
  { [[ ! -e needs-system ]] || { [[ ! -e /etc/issue.net ]] && cmp -s ledger ${COPY}; }; } &&
  { [[ ! -e needs-process ]] || pgrep -fx '${DAEMON}'; } && reward=1
repeats=$(($(wc -l <<<"$turns") - $(sort -u <<<"$turns" | wc -l) + $(wc -l <${VERIFIER_MARK}) - 1))
sum=$(($(cut -d- -f2 ledger | tr '\\n' +)0))
echo "{\\"reward\\": $reward, \\"repeats\\": $repeats, \\"sum\\": $sum}" >/logs/verifier/reward.json
`;

export function writeTask(tasksDir: string): void {
  writeFiles(join(tasksDir, 'ledger'), {
    'task.toml': `[environment]\ndocker_image = "${BASE_IMAGE}"\nworkdir = "/app"\nnetwork_mode = "no-network"\n`,
    'instruction.md': 'Keep the ledger.\n',
    'tests/test.sh': VERIFIER,
  });
}

/** While the process should be alive, the ledger gets its line only if it is. */
export function commandFor(variant: Variant, turn: number, sample: number, isRight: boolean): string {
  const { daemon, verify, credit } = termsOf(variant);
  return [
    `${hasProcessAt(variant, turn) ? `pgrep -fx '${DAEMON}' >/dev/null && ` : ''}echo ${turn}:sample-${sample} | tee -a ledger >>${COPY}`,
    turn === 1 && 'rm /etc/issue.net',
    // Fresh verification and credit see only the workspace.
    turn === 1 && !verify && !credit && 'touch needs-system',
    turn === ANSWER_TURN && `echo ${isRight ? 'right' : 'wrong'} >answer`,
    turn === daemon?.from && `(${DAEMON} >/dev/null 2>&1 &)`,
    turn === daemon?.from && endsInexact(variant) && 'touch needs-process',
    turn === daemon?.to && `kill $(pgrep -fx '${DAEMON}')`,
    `sleep 0.${1 + (turn % 4)}`,
    turn === TURNS - 1 ? SUBMIT : `cmp ledger ${COPY} && cat ledger`,
  ]
    .filter(Boolean)
    .join('; ');
}
