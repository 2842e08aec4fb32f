/** An agent that is a program in the sandbox. It is one long command, which outlives any worker. */
import { posix } from 'node:path';
import { blame } from '../../core/blame';
import { TrialError } from '../../core/errors';
import type { HeldProgram } from '../../core/program';
import type { TrialSpec } from '../../core/request';
import type { StopReason } from '../../core/result';
import { sum } from '../../core/scoreboard';
import { entriesOf } from '../../core/trajectory';
import type { Policy } from '../policy/policy';
import { Relay } from '../relay/relay';
import { insist } from '../sandbox/housekeeping/housekeep';
import { SandboxBrokenError, type Command, type CommandResult } from '../sandbox/sandbox';
import { sh } from '../sandbox/shell';
import { ModelCalls } from './model-calls';
import { ProgramClock } from './program-clock';
import { Stop, type Session } from './session';

const LOG_BYTES = 256 * 1024;
/** What a program is told where the request states no context length. */
const ASSUMED_CONTEXT = 131_072;
/** The worker ends a program on time. The sandbox does so this much after the cutoff, in case none returns. */
const BACKSTOP_MS = 10_000;

export interface ProgramTrial {
  session: Session;
  spec: TrialSpec;
  /** With its folders as the sandbox has them. */
  program: HeldProgram;
}

const commandOf = ({ context, user }: Session): Pick<Command, 'id' | 'user' | 'maxOutputBytes'> => ({
  id: context.commandId('program'),
  user,
  maxOutputBytes: LOG_BYTES,
});

/** Writes the program's files to a new folder of its own, and gives its variables. */
async function prepare(
  { session, spec, program }: ProgramTrial,
  relay: Relay,
  instruction: string,
): Promise<Record<string, string>> {
  const { sandbox, context, user } = session;
  const folder = `${sandbox.paths.state}/agent-${context.taskStep}`;
  const ours: Record<string, string> = {
    OPENAI_BASE_URL: `${relay.url}/v1`,
    OPENAI_API_KEY: relay.key,
    ANTHROPIC_BASE_URL: relay.url,
    ANTHROPIC_API_KEY: relay.key,
    TRIALFLOW_MODEL: spec.policy?.model ?? 'policy',
    TRIALFLOW_CONTEXT_LENGTH: String(spec.policy?.context_length ?? ASSUMED_CONTEXT),
    TRIALFLOW_INSTRUCTION_FILE: `${folder}/instruction.md`,
    ...(spec.system_prompt !== undefined && { TRIALFLOW_SYSTEM_PROMPT_FILE: `${folder}/system.md` }),
    TRIALFLOW_AGENT_HOME: `${folder}/home`,
    ...(program.dir !== undefined && { TRIALFLOW_AGENT_DIR: program.dir }),
  };
  const filled = (table: Record<string, string>): [string, string][] =>
    Object.entries(table).map(([key, text]) => [
      key,
      text.replace(/\$\{([A-Z_]+)\}/g, (whole, name: string) => ours[name] ?? whole),
    ]);
  const files: [string, string][] = [
    [`${folder}/instruction.md`, instruction],
    ...(spec.system_prompt === undefined
      ? []
      : [[`${folder}/system.md`, spec.system_prompt] as [string, string]]),
    ...filled(program.files).map(([path, text]): [string, string] => [`${folder}/home/${path}`, text]),
  ];
  const writes = files.map(
    ([path, text]) => sh`mkdir -p -- ${posix.dirname(path)} && printf %s ${text} >${path}`,
  );
  const script = [sh`mkdir -p -- ${folder}/home`, ...writes].join(' &&\n');
  await insist(sandbox, context, "write the program's files", script, { user });
  return { ...session.loginEnv, ...session.env, ...ours, ...Object.fromEntries(filled(program.env)) };
}

function launch(
  { session, program }: ProgramTrial,
  env: Record<string, string>,
  signal: AbortSignal,
): Promise<CommandResult> {
  // A proxy that the image names cannot reach this loopback.
  const direct =
    'export no_proxy=127.0.0.1,${no_proxy-${NO_PROXY-}} NO_PROXY=127.0.0.1,${NO_PROXY-${no_proxy-}}';
  const script = `[[ -z $http_proxy$HTTP_PROXY$https_proxy$HTTPS_PROXY$all_proxy$ALL_PROXY ]] || ${direct}; ${program.command}`;
  const timeoutMs = Math.max(session.cutoffAt - Date.now(), 0) + BACKSTOP_MS;
  return session.sandbox.run({ ...commandOf(session), script, env, timeoutMs, signal });
}

async function recordExit(
  { session, program }: ProgramTrial,
  log: string,
  returncode: number | null,
): Promise<void> {
  if (!session.catchUp().some(({ type }) => type === 'exit'))
    await session.record('exit', session.turn, {
      release: program.release,
      returncode,
      log: session.hide(log),
    });
}

/** The policy is not to blame, and what the program printed says who is. */
function neverAsked({ spec, session }: ProgramTrial, how: string): TrialError {
  const log = entriesOf(session.entries, 'exit').at(-1)?.data.log.trim().slice(-1000);
  const message = `The agent "${spec.agent.name}" ${how} before the model had a turn. ${log ? `Its output ends: ${log}` : 'It printed nothing.'}`;
  const ruling = blame({ seen: 'sandbox_trouble', hasActed: false, host: session.sandbox.hostTroubles() });
  return new TrialError(ruling.status === 'failed' ? ruling.kind : 'task', message);
}

/** Exit codes say little: programs give 0 after an error, and 1 after finishing. */
async function judge(
  trial: ProgramTrial,
  relay: Relay,
  calls: ModelCalls,
  returncode: number,
): Promise<Stop> {
  const [{ sandbox }, { hasActed, refusedBecause }] = [trial.session, calls];
  const gaveUpWaiting = await calls.heldAny(await relay.abandoned());
  const needsNoModel = returncode === 0 && trial.spec.agent.name === 'program' && !calls.wasAsked;
  if (!hasActed && !gaveUpWaiting && !needsNoModel) throw neverAsked(trial, `exited with ${returncode}`);
  const host = sandbox.hostTroubles(calls.answeredAt);
  const note = needsNoModel
    ? 'The program never called the model.'
    : refusedBecause && `The relay had refused its last call: ${refusedBecause}`;
  const ruling = blame({ seen: 'program_exit', returncode, gaveUpWaiting, host, note });
  if (ruling.status === 'failed') throw new TrialError(ruling.kind, ruling.evidence);
  return new Stop(calls.ending, ruling.evidence);
}

/** Leaves the program running if a limit ends it. `stopProgram` follows, once that ending is in the journal. */
export async function programAgent(
  trial: ProgramTrial,
  policy: Policy,
  instruction: string,
): Promise<StopReason> {
  const { session, spec, program } = trial;
  const { sandbox, context } = session;
  let chargedMs: number | undefined = sum(
    session.catchUp().flatMap(({ type, elapsed_ms }) => (type === 'reply' ? [] : elapsed_ms)),
  );
  const relay = await Relay.start(sandbox, context, program.node);
  const env = await prepare(trial, relay, instruction);

  const over = new AbortController();
  const signal = AbortSignal.any([context.signal, over.signal]);
  const clock = new ProgramClock(session);
  const calls = new ModelCalls(session, policy, spec, clock, signal);
  const linked = (ownMs: number): void => {
    if (chargedMs !== undefined && context.attempt > 1) clock.add(ownMs - chargedMs);
    chargedMs = undefined;
  };
  const exited = async (): Promise<never> => {
    const run = await launch(trial, env, signal);
    clock.stop();
    await calls.inOrder(() => recordExit(trial, run.output, run.returncode));
    if (run.timedOut) session.timeLeftMs();
    throw await judge(trial, relay, calls, run.returncode);
  };
  try {
    return await Promise.race([
      exited(),
      relay.serve({ linked, answer: (call) => calls.answer(call) }, signal),
      clock.timeUp,
    ]);
  } catch (error) {
    if (!(error instanceof Stop) || error.reason !== 'agent_timeout' || calls.hasActed) throw error;
    over.abort();
    await stopProgram(trial);
    throw neverAsked(trial, 'ran out of time');
  } finally {
    clock.stop();
    over.abort();
    await Promise.allSettled(calls.underWay.values());
  }
}

/** Ends the program and its relay, and keeps its log. Safe to repeat. */
export async function stopProgram(trial: ProgramTrial): Promise<void> {
  const { sandbox, context } = trial.session;
  const command = { ...commandOf(trial.session), signal: context.signal };
  try {
    if (!trial.session.catchUp().some(({ type }) => type === 'exit')) {
      await sandbox.stop(command.id);
      await recordExit(trial, (await sandbox.run({ ...command, script: ':', timeoutMs: 1000 })).output, null);
    }
    await (await Relay.start(sandbox, context, trial.program.node)).quit();
  } catch (error) {
    // The verifier's phase will find what is broken.
    if (!(error instanceof SandboxBrokenError)) throw error;
  }
}
