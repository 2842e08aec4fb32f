/** What a trial's phases have to do with its checkpoints, apart from restoring one. */
import type { Logger } from 'pino';
import { digestOf } from '../../core/digest';
import { isFaithful } from '../../core/moves';
import type { StepFindings } from '../../core/outcome';
import type { Pool } from '../../core/pool';
import { Checkpointer } from '../checkpoint/checkpointer';
import type { Source, Uploads } from '../checkpoint/uploads';
import type { Lease } from '../state/lease';
import type { PhaseContext, Terms } from './context';
import type { PhaseRunner } from './runner';

export interface CheckpointServices {
  uploads: Uploads;
  /** Whether the host wants its trials to move. */
  isLeaving: () => boolean;
}

type Holder = Terms & Pick<PhaseContext, 'trialId' | 'spool' | 'markers'>;

export const configDigest = ({ agent_config }: Pool): string => digestOf(agent_config ?? null);

export function sourceOf({
  trialId,
  stay = 0,
  spool,
  markers,
  pinned,
  task_dir,
  pool,
  admitted_at,
}: Holder): Source {
  const ground = {
    task: pinned ?? { sha256: '', dir: task_dir },
    is_local: pool.sandbox === 'local',
    agent_config: configDigest(pool),
    began_at: admitted_at ?? Date.now(),
  };
  return { trialId, stay, spool, markers, ground };
}

export const sourceIn = ({ data, id, spool, markers }: Lease): Source =>
  sourceOf({ ...data, trialId: id, spool, markers });

/** Credit needs the objects of the turns' snapshots, which may rest on those of an earlier step's patch. */
export const stateFoldersOf = ({ spec, timeouts }: Terms): string[] =>
  spec.credit ? ['turns/objects', ...(timeouts.steps ? ['git/objects'] : [])] : [];

export function checkpointerFor(
  context: PhaseContext,
  services: CheckpointServices,
  steps: StepFindings[],
): Checkpointer | undefined {
  const { spec, spool, pool } = context;
  if (!spec.checkpoints && !spec.fork_of) return undefined;
  const upload = (): void => void services.uploads.start(sourceOf(context));
  const isLeaving = (): boolean => !pool.batch && services.isLeaving();
  return new Checkpointer({
    context,
    spec,
    spool,
    steps,
    stateFolders: stateFoldersOf(context),
    upload,
    isLeaving,
  });
}

/** Whether the trial could go on elsewhere and lose no more than the turn under way. */
function isReadyToMove(lease: Lease, phase: string, turn: number): boolean {
  const { spec, pool } = lease.data;
  const last = lease.spool.latest?.carry.last;
  // No other host serves the queue of a `trialflow run`.
  if (!spec.checkpoints || pool.batch || lease.spool.waiting.length > 0) return false;
  // With its verdict in, a trial has nothing to gain from the queue, and a reward to lose.
  if (/^(control|counterfactual)/.test(phase)) return false;
  if (!last) return /^(create|restore)/.test(phase);
  if (!isFaithful(last, spec)) return false;
  if (!phase.startsWith('agent')) return last.end;
  return !last.end && last.turn === turn && lease.readJournal().at(-1)?.type !== 'end';
}

/** Ends the phases of the trials that are ready to move. Their workflows take them elsewhere. */
export function evictReady(hostId: string, phases: PhaseRunner, log: Logger): void {
  for (const { lease, name, doings } of phases.running()) {
    if (!isReadyToMove(lease, name, doings.now.turn)) continue;
    phases.end(lease, name, { kind: 'host_lost', message: `Host ${hostId} was drained.`, loss: 'drained' });
    log.info({ trial: lease.id }, 'moving the trial off this host');
  }
}
