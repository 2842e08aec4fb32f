import type { Deadlines } from '../../core/deadlines';
import { InputError } from '../../core/errors';
import type { AgentEnd, StepFindings } from '../../core/outcome';
import { hasPolicy } from '../../core/request';
import type { StopReason } from '../../core/result';
import { entriesOf } from '../../core/trajectory';
import { writeDoor, type Door } from '../../store/doors';
import { withInputs } from '../../store/inputs';
import type { Store } from '../../store/store';
import { readWork } from '../../store/work';
import { bashAgent } from '../agent/bash';
import { briefing } from '../agent/briefing';
import { Abandoned, ExternalLoop, type Doorway } from '../agent/external';
import { oracleAgent } from '../agent/oracle';
import { programAgent, stopProgram, type ProgramTrial } from '../agent/program';
import { Cutoff, Session, Stop } from '../agent/session';
import { openShell } from '../agent/shell';
import { toolAgent } from '../agent/tool';
import type { Checkpointer } from '../checkpoint/checkpointer';
import { policyFor } from '../policy/choose';
import type { Policy } from '../policy/policy';
import { asMounted } from '../programs/mounts';
import { enterNetwork } from '../sandbox/housekeeping/network';
import { SandboxBrokenError, type Sandbox } from '../sandbox/sandbox';
import { watchSandbox } from '../sandbox/watch';
import { requestEnv } from '../task/host-env';
import type { Task } from '../task/task';
import { applyWork } from '../workspace/patches';
import { carriesRest, listStart } from '../workspace/rest';
import { asUnavailable, Scripts } from '../workspace/scripts';
import { baselineBytes, Workspace, type Taken } from '../workspace/workspace';
import { checkpointerFor, sourceOf, type CheckpointServices } from './checkpoints';
import type { PhaseContext } from './context';
import { chargeToPolicy, type Examined } from './evidence';
import { withFirstTurn, type Sampling } from './first-turn';
import { agentsTask, mainSandbox } from './sandboxes';
import { optionalEnd } from './snapshot';

/** What the agent's phase needs beyond any other. */
export interface AgentServices extends CheckpointServices, Sampling {
  doorway: Doorway;
}

const programTrial = (session: Session, { spec, program, pool }: PhaseContext): ProgramTrial | undefined =>
  program && { session, spec, program: asMounted(program, pool.sandbox) };

const stepsOf = ({ plan }: Task): number => plan?.steps.length ?? 1;

const noteDoor = (
  { store, trialId, taskStep: step, attempt }: PhaseContext,
  task: Task,
  state: Pick<Door, 'open' | 'ending'>,
): Promise<void> => writeDoor(store, trialId, { step, steps: stepsOf(task), attempt, ...state });

async function play(
  session: Session,
  task: Task,
  context: PhaseContext,
  { tokenizers, doorway }: AgentServices,
): Promise<StopReason> {
  const { spec, pool, store } = context;
  const policy = (): Promise<Policy> =>
    policyFor(spec, { keys: pool.policy_keys, tokenizers, store }, context);
  const trial = programTrial(session, context);
  if (trial) return programAgent(trial, await policy(), briefing(task, 'program'));
  if (!hasPolicy(spec.agent.name))
    await session.captures.checkpointDuring(session.turn, () => Promise.resolve());
  switch (spec.agent.name) {
    case 'nop':
      return 'submitted';
    case 'oracle':
      return oracleAgent(session, task, spec, pool.allow_env);
    case 'external': {
      const briefed = { instruction: briefing(task, 'external'), steps: stepsOf(task) };
      const loop = new ExternalLoop(session, spec, spec.policy && (await policy()), briefed);
      return loop.serve(async () =>
        noteDoor(context, task, { open: await doorway.open(loop, context.signal) }),
      );
    }
    case 'bash':
      return bashAgent(
        session,
        withFirstTurn(await policy(), context),
        briefing(task, 'bash'),
        spec,
        pool.agent_config,
      );
    default:
      return toolAgent(session, withFirstTurn(await policy(), context), task, spec, pool);
  }
}

/** The endings that are the agent's own. Anything else is a fault, and is thrown on. */
async function endingFor(error: unknown, session: Session, trial: Examined): Promise<AgentEnd> {
  if (error instanceof Stop) return { stop_reason: error.reason, evidence: error.evidence };
  if (error instanceof Abandoned) return { stop_reason: 'agent_timeout', abandoned: error.message };
  if (error instanceof Cutoff) return { stop_reason: 'agent_timeout', cut_short: true };
  if (!(error instanceof SandboxBrokenError)) throw error;
  const evidence = await chargeToPolicy(session.sandbox, trial, error, session.hasActed);
  return { stop_reason: 'sandbox_broken', broken: { detail: error.detail, usable: error.usable }, evidence };
}

/** Does in a new workspace what the agent of trial `id` did, as `user`. */
export async function restoreWork(
  store: Store,
  id: string,
  { scripts }: Workspace,
  start: Taken,
  user: string | undefined,
): Promise<void> {
  const work = await readWork(store, id);
  const refuse = (why: string): never => {
    throw new InputError(`Cannot apply the patch of the trial "${id}": ${why}`);
  };
  if ('unavailable' in start) return refuse(start.unavailable);
  const owner = await scripts.ownerFor(user);
  await applyWork(scripts, { store, trialId: id }, work, { start: start.tree, owner }).catch(
    (error: unknown) => refuse(asUnavailable(error).unavailable),
  );
}

export async function runAgent(
  phase: PhaseContext,
  limits: Deadlines,
  services: AgentServices,
  earlierSteps: StepFindings[],
): Promise<AgentEnd> {
  const spec = await withInputs(phase.store, phase.spec, phase.inputs);
  const task = agentsTask({ ...phase, spec });
  const checkpointer = checkpointerFor(phase, services, earlierSteps);
  const end = await playOnce({ ...phase, spec }, task, limits, { ...services, checkpointer });
  if (spec.checkpoints) {
    const endsAt = optionalEnd(phase);
    const spareMs = (): number => endsAt - Date.now();
    const open = (): Promise<Sandbox> => mainSandbox(phase);
    await checkpointer?.atEnd(end, { entries: phase.readJournal(), signal: phase.signal, spareMs, open });
    // Once the workflow knows of this end, no earlier checkpoint will do for a move.
    await services.uploads.waitFor(sourceOf(phase), spareMs(), phase.signal);
  }
  // After the journal has the ending, so that a submit which was answered cannot be lost.
  if (spec.agent.name === 'external')
    await noteDoor(phase, task, { ending: end.abandoned ?? end.stop_reason });
  return end;
}

async function playOnce(
  phase: PhaseContext,
  task: Task,
  limits: Deadlines,
  { checkpointer, ...services }: AgentServices & { checkpointer: Checkpointer | undefined },
): Promise<AgentEnd> {
  const journal = await phase.openJournal();
  const watch = new AbortController();
  try {
    if (journal.end && !phase.program) return journal.end;
    const sandbox = await mainSandbox(phase);
    const context = { ...phase, signal: AbortSignal.any([phase.signal, watch.signal]) };
    const workspace = new Workspace(new Scripts(sandbox, context));
    const session = new Session({
      context,
      journal,
      sandbox,
      limits,
      workspace,
      checkpointer,
      pauses: services.pauses,
      labels: phase.spec.labels,
      user: task.agent.user,
      ...requestEnv(phase.spec.env, phase.pool.allow_env),
      actsByCommand: phase.spec.agent.name === 'external' && !phase.spec.policy,
    });
    // After the journal has the ending, or a retry would take the kill for the policy's doing.
    const settle = async (end: AgentEnd): Promise<AgentEnd> => {
      const trial = programTrial(session, context);
      if (trial && end.broken?.usable !== false && !watch.signal.aborted) await stopProgram(trial);
      return end;
    };
    if (journal.end) return await settle(journal.end);
    await enterNetwork(sandbox, context, task.environment, task.agent.network);
    const { name } = context.spec.agent;
    // Before the first snapshot, so that what a profile writes is not the policy's work. The oracle's shell is Harbor's.
    try {
      session.loginEnv = await openShell(
        sandbox,
        context,
        task.agent.user,
        context.login_shell && hasPolicy(name),
      );
    } catch (error) {
      return await journal.finish(session.turn, await endingFor(error, session, { task, context }));
    }
    const shell = hasPolicy(name) ? { login_shell: session.loginEnv !== null } : {};
    if (context.taskStep === 0) await session.captures.snapshot(-1);
    // What the last verifier and this step's set-up wrote is no edit of the policy's.
    else if (context.spec.credit && journal.ahead.length === 0)
      await session.captures.snapshot(session.turn - 1, 'start', { opens: true });
    if (carriesRest(context.spec)) await listStart(workspace.scripts);
    const start = entriesOf(journal.entries, 'snapshot')[0]?.data;
    const { regrade_of, credit } = context.spec;
    if (start && regrade_of !== undefined)
      await restoreWork(context.store, regrade_of, workspace, start, task.agent.user);

    const shed = async (): Promise<void> => {
      await Promise.all([workspace.giveUpTurns(), checkpointer?.giveUp(sandbox)]);
    };
    // A fork holds its parent's snapshots, whatever it has asked for itself.
    const overhead = { bytes: baselineBytes(journal.entries), shed: (credit ?? checkpointer) && shed };
    watchSandbox(sandbox, task.environment.storageMb, overhead, watch.signal).catch((error: unknown) =>
      watch.abort(error),
    );
    const end = await play(session, task, context, services).then(
      (stop_reason): AgentEnd => ({ stop_reason }),
      (error: unknown) =>
        endingFor(watch.signal.aborted ? watch.signal.reason : error, session, { task, context }),
    );
    return await settle(await journal.finish(session.turn, { ...end, ...shell }));
  } finally {
    watch.abort();
    await journal.close();
  }
}
