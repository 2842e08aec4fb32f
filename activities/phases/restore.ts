/** Makes a trial's new slot what a checkpoint says. The agent's loop then replays the journal, as after a worker's restart. */
import { firstOwnTurn, type Ground, type Line } from '../../core/checkpoints';
import { messageOf, TrialError } from '../../core/errors';
import type { StepFindings } from '../../core/outcome';
import { hasPolicy } from '../../core/request';
import { DamagedError } from '../../core/stored';
import { entriesOf, type Entry } from '../../core/trajectory';
import { readLine } from '../../store/checkpoints';
import { openShell } from '../agent/shell';
import { tokensLeft } from '../agent/turn';
import { SandboxFiles } from '../checkpoint/files';
import { readCheckpoints, readRouting, rebased, restoreFiles, type Stored } from '../checkpoint/restore';
import { enterNetwork } from '../sandbox/housekeeping/network';
import type { Carry } from '../state/spool';
import { carriesRest, listStart } from '../workspace/rest';
import { asUnavailable, Scripts, SnapshotError } from '../workspace/scripts';
import { Workspace } from '../workspace/workspace';
import { configDigest, stateFoldersOf } from './checkpoints';
import type { PhaseContext } from './context';
import { MAIN, mainSandbox, taskIn } from './sandboxes';
import { keepImageTests } from './verify/image-tests';

/** Where the trial goes on. */
export interface Restored {
  taskStep: number;
  steps: StepFindings[];
}

type Listed = Pick<Carry, 'listing' | 'known' | 'given_up'>;

/** A fork's credit is for its own edits, unless it trains on the inherited turns and has their snapshots. */
async function creditStart(context: PhaseContext, workspace: Workspace, entries: Entry[]): Promise<Entry[]> {
  const { credit, fork_of } = context.spec;
  const [first, ...later] = entriesOf(entries, 'snapshot');
  if (!credit || !fork_of?.turn || !first || 'unavailable' in first.data) return [];
  if (firstOwnTurn(context.spec) === 0 && later.at(-1)?.turn === fork_of.turn - 1) return [];
  const taken = await workspace.afterTurn('fork', first.data.tree, Infinity);
  const data = 'tree' in taken ? { tree: taken.tree, changed: [], anew: true } : taken;
  return [{ type: 'snapshot', turn: fork_of.turn, elapsed_ms: 0, data }];
}

async function restoreSandbox(
  context: PhaseContext,
  { ground, isAtFork }: { ground: Ground; isAtFork: boolean },
  checkpoints: Stored[],
): Promise<{ entries: Entry[]; listed: Listed }> {
  const { spec, store } = context;
  const [sandbox, task] = [await mainSandbox(context), taskIn(context, MAIN)];
  const workspace = new Workspace(new Scripts(sandbox, context));
  const { scripts } = workspace;
  // As before any agent, and so before the policy's files can change what a login shell gives.
  await enterNetwork(sandbox, context, task.environment, task.agent.network);
  await openShell(sandbox, context, task.agent.user, context.login_shell && hasPolicy(spec.agent.name));
  const baseline = await restoreFiles(scripts, { store, ground, checkpoints }, async () => {
    // This sandbox's set-up may have written other fixtures than the first one's.
    if (spec.verify === 'task')
      await keepImageTests(sandbox, {
        ...context,
        commandId: (label) => context.commandId(`restored ${label}`),
      });
    const taken = await workspace.baseline();
    if (carriesRest(spec)) await listStart(scripts);
    return taken;
  });
  const { entries, isSame } = rebased(
    checkpoints.flatMap((each) => each.entries),
    baseline,
  );
  if (!isSame)
    context.noteRetry({
      step: 'restore',
      attempt: 1,
      cause: "this host's image has another workspace than the checkpoint's",
    });

  const survey =
    spec.checkpoints &&
    (await new SandboxFiles(scripts).survey('now', stateFoldersOf(context)).catch(asUnavailable));
  const listed: Listed =
    survey && 'listing' in survey
      ? { listing: survey.listing, known: [...survey.processes.signs.keys()] }
      : { known: [], given_up: survey?.unavailable };
  // After the listing, so that the next layer has its objects.
  return {
    entries: [...entries, ...(isAtFork ? await creditStart(context, workspace, entries) : [])],
    listed,
  };
}

async function restoreLine(
  context: PhaseContext,
  line: Line | null,
  withSandbox: boolean,
): Promise<Restored> {
  const { store, markers, spool, pool } = context;
  const { points = [], ground, inherited = 0 } = line ?? {};
  const checkpoints = await readCheckpoints(store, points);
  const [last, latest] = [points.at(-1), checkpoints.at(-1)];
  if (!ground || !last || !latest)
    throw new DamagedError(`${store.location} has lost the trial's checkpoints`);
  if (!last.end && context.spec.agent.name === 'bash' && ground.agent_config !== configDigest(pool))
    throw new TrialError(
      'task',
      "This host has another --agent-config than the checkpoint's. Give both hosts the same.",
    );

  const stored = checkpoints.flatMap(({ entries }) => entries);
  const replies = entriesOf(stored, 'reply').map(({ data }) => data);
  if (points.length === inherited && tokensLeft(replies, context.spec.limits) <= 0)
    throw new TrialError(
      'task',
      'The token limits count what was inherited, and leave this fork none. Raise them.',
    );
  const { entries, listed } = withSandbox
    ? await restoreSandbox(context, { ground, isAtFork: points.length === inherited }, checkpoints)
    : { entries: stored, listed: { known: [] } };
  for (const [file, rows] of await readRouting(store, checkpoints)) await markers.putRouting(file, rows);
  const tools = checkpoints.find((each) => each.tools)?.tools;
  if (tools) markers.keepOfferedTools(tools);
  context.assertCurrent();
  await context.seedJournal(entries);
  const bytes = points.slice(inherited).reduce((sum, point) => sum + point.bytes, 0);
  // Whatever the parent's sandbox had besides its files, this one is all that a fork has.
  const position = points.length === inherited ? { ...last, state: 'exact' as const } : last;
  await spool.add({
    carry: {
      ...listed,
      last: position,
      covered: stored.length,
      timeouts: 0,
      bytes,
      // With no token sampled yet, any tokenizer will do.
      prompting:
        latest.prompting && (replies.length > 0 ? latest.prompting : { tools: latest.prompting.tools }),
    },
  });
  return { taskStep: last.step, steps: latest.steps };
}

/** Without a sandbox it restores the journal alone, for a trial that has only its record, or credit, left to do. */
export async function restore(context: PhaseContext, withSandbox: boolean): Promise<Restored> {
  try {
    return await restoreLine(context, await readLine(context.store, context.trialId), withSandbox);
  } catch (error) {
    if (!(error instanceof SnapshotError || error instanceof DamagedError)) throw error;
    throw new TrialError('sandbox', `Cannot restore the checkpoint: ${messageOf(error)}`);
  }
}
