/** The tool agent: pending, then generating and processing tools in turn, until it has terminated. */
import { z } from 'zod';
import { agentLimits } from '../../core/agent-config';
import { clip } from '../../core/errors';
import type { Pool } from '../../core/pool';
import type { TrialSpec } from '../../core/request';
import type { StopReason } from '../../core/result';
import { messagesOf, type Message, type Reply } from '../../core/trajectory';
import type { Policy } from '../policy/policy';
import type { Attempt } from '../state/attempt';
import type { Task } from '../task/task';
import { invoke } from '../tools/invoke';
import { TaskServers } from '../tools/task-servers';
import { BadArguments, type Arguments, type Situation } from '../tools/tool';
import { openTool, registryToolsetOf, toolsetOf, type PinnedTool } from '../tools/toolset';
import { callsIn, CUT_OFF, type ToolCall } from './actions';
import { briefing } from './briefing';
import { toolOpeningMessages } from './prompts';
import type { Session } from './session';
import { meantToCall } from './stray-call';
import { truncate } from '../../core/truncate';
import { answerTo, nextReply, tokensLeft, type Opening } from './turn';

type Step = { callId?: string } & ({ tool: PinnedTool; args: Arguments } | { mistake: string });

type State =
  | { name: 'pending' }
  | { name: 'generating' }
  | { name: 'processing_tools'; steps: Step[] }
  | { name: 'terminated'; reason: StopReason };

const UNREAD_CALL =
  'Your reply seems to hold a tool call that could not be read, so nothing ran. Make it again in exactly the form that you were shown, with its opening and closing tags. If you are done, reply without one.';

const argumentsSchema = z.record(z.string(), z.unknown());

const isCutOff = ({ cut_off, finish_reason }: Reply): boolean => cut_off ?? finish_reason === 'length';

const usageOf = ({ name, signature }: PinnedTool): string =>
  `The parameters of ${name} are: ${JSON.stringify(signature.parameters)}`;

const schemasOf = (toolset: PinnedTool[]): object[] =>
  toolset.map(({ name, signature }) => ({ type: 'function', function: { name, ...signature } }));

/** Undefined where the task has servers, since only its sandbox can tell their tools. */
export async function toolOpening(
  task: Task,
  spec: TrialSpec,
  pool: Pool,
  context: Attempt,
): Promise<Opening | undefined> {
  if (task.environment.mcpServers.length > 0) return undefined;
  return {
    messages: toolOpeningMessages(briefing(task, 'tool'), spec.system_prompt),
    tools: schemasOf(await registryToolsetOf(spec, pool, context)),
  };
}

class ToolLoop {
  constructor(
    private readonly session: Session,
    private readonly policy: Policy,
    private readonly spec: TrialSpec,
    private readonly toolset: PinnedTool[],
    private readonly servers: TaskServers,
    private readonly task: Task,
  ) {}

  async run(): Promise<StopReason> {
    let state: State = { name: 'pending' };
    while (state.name !== 'terminated') {
      if (state.name === 'pending') state = await this.open(briefing(this.task, 'tool'));
      else if (state.name === 'generating') state = await this.generate();
      else state = await this.process(state.steps);
    }
    await this.snapshot();
    return state.reason;
  }

  private async open(instruction: string): Promise<State> {
    await this.session.open(toolOpeningMessages(instruction, this.spec.system_prompt));
    // A task's earlier steps may have used them up.
    if (this.session.turn >= agentLimits(this.spec).max_turns)
      return { name: 'terminated', reason: 'max_turns' };
    return { name: 'generating' };
  }

  private async generate(): Promise<State> {
    const reply = await nextReply(this.session, this.policy, this.spec, schemasOf(this.toolset));
    const steps = this.stepsIn(reply);
    const reason = this.endAfter(reply, steps);
    return reason ? { name: 'terminated', reason } : { name: 'processing_tools', steps };
  }

  private stepsIn(reply: Reply): Step[] {
    const calls = callsIn(reply.message);
    const names = this.toolset.map(({ name }) => name);
    if (calls.length === 0 && !isCutOff(reply) && meantToCall(reply, names))
      return [{ mistake: UNREAD_CALL }];
    return calls.map((call, index) =>
      reply.cut_off && index === calls.length - 1
        ? { callId: call.callId, mistake: CUT_OFF }
        : this.plan(call, index),
    );
  }

  /** As in verl, calls are not run when a limit keeps the policy from seeing their answers. */
  private endAfter(reply: Reply, steps: Step[]): StopReason | undefined {
    const { turn, replies } = this.session;
    const { max_turns } = agentLimits(this.spec);
    const { max_user_turns = Infinity } = this.spec.agent;
    if (steps.length === 0) return isCutOff(reply) ? 'response_length' : 'submitted';
    if (tokensLeft(replies, this.spec.limits) <= 0) return 'response_length';
    return turn + 1 >= max_turns || turn >= max_user_turns ? 'max_turns' : undefined;
  }

  /** One after another: the calls share a sandbox, and a race between them could not be replayed. */
  private async process(steps: Step[]): Promise<State> {
    const answers: Message[] = [];
    for (const [index, step] of steps.entries())
      answers.push(
        answerTo(step, 'mistake' in step ? step.mistake : await this.call(index, step.tool, step.args)),
      );
    await this.snapshot();
    await this.session.say(answers);
    this.session.turn++;
    return { name: 'generating' };
  }

  private plan({ callId, name, args }: ToolCall, index: number): Step {
    const limit = this.spec.agent.max_parallel_calls;
    if (index >= limit) {
      const most = limit === 1 ? 'one call' : `${limit} calls`;
      return { callId, mistake: `This call was not run: a reply may make at most ${most}. Make it again.` };
    }
    const tool = this.toolset.find((candidate) => candidate.name === name);
    const exists = `The tools are: ${this.toolset.map((candidate) => candidate.name).join(', ')}.`;
    if (!tool) {
      const problem =
        name === ''
          ? 'The call is malformed: no tool name and arguments could be read from it, so nothing ran.'
          : `There is no tool ${JSON.stringify(clip(name, 100))}.`;
      return { callId, mistake: `${problem} ${exists}` };
    }
    const parsed = argumentsSchema.safeParse(args?.value);
    if (parsed.success) return { callId, tool, args: parsed.data };
    // Not every model writes its calls in JSON.
    const problem = args
      ? 'The arguments must be a JSON object'
      : 'The call is cut off or malformed, or its arguments are not valid JSON';
    return { callId, mistake: `${problem}, so nothing ran. ${usageOf(tool)}` };
  }

  private async call(index: number, pinned: PinnedTool, args: Arguments): Promise<string> {
    const { max_tool_response_length, tool_response_truncate_side } = this.spec.agent;
    const { name, entry } = pinned;
    const limitMs = 1000 * (entry.timeout_sec ?? agentLimits(this.spec).command_timeout_sec);
    const { output } = await this.session.call(
      index,
      `${name} ${JSON.stringify(args)}`,
      { limitMs, isService: 'service' in entry && entry.service === true },
      async (signal) => {
        const tool = await openTool(pinned, this.servers, signal);
        const asked = { name, arguments: JSON.stringify(args) };
        return async (site) => {
          try {
            const { text, reward = null } = await invoke(name, tool, args, site, () => this.situation());
            // Through UTF-8, because an endpoint refuses half a surrogate pair.
            const kept = Buffer.from(truncate(text, max_tool_response_length, tool_response_truncate_side));
            return { ...asked, output: kept.toString(), reward };
          } catch (error) {
            if (!(error instanceof BadArguments)) throw error;
            return { ...asked, output: `${error.message}. ${usageOf(pinned)}`, reward: null };
          }
        };
      },
    );
    return output;
  }

  /** A copy, so that no tool can change what the policy is shown. */
  private situation(): Situation {
    const { task: name, labels, metadata = {} } = this.spec;
    const task = { name, instruction: this.task.instruction };
    return structuredClone({ messages: messagesOf(this.session.entries), task, labels, metadata });
  }

  private async snapshot(): Promise<void> {
    if (this.spec.credit) await this.session.captures.snapshot(this.session.turn);
  }
}

export async function toolAgent(
  session: Session,
  policy: Policy,
  task: Task,
  spec: TrialSpec,
  pool: Pool,
): Promise<StopReason> {
  const { sandbox, context } = session;
  const servers = new TaskServers(sandbox, task, pool.allow_env, context.markers);
  try {
    const toolset = await toolsetOf(spec, pool, servers, context);
    return await new ToolLoop(session, policy, spec, toolset, servers, task).run();
  } finally {
    await servers.close();
  }
}
