import { posix } from 'node:path';
import { agentLimits, type AgentConfig, type AgentLimits } from '../../core/agent-config';
import { TrialError } from '../../core/errors';
import type { TrialSpec } from '../../core/request';
import type { CommandRun, Reply } from '../../core/trajectory';
import { housekeep } from '../sandbox/housekeeping/housekeep';
import { MAX_OUTPUT_BYTES } from '../sandbox/output';
import { quoteAll, sh } from '../sandbox/shell';
import { BASH_TOOL, observation } from '../tools/bash';
import {
  actionPattern,
  callsIn,
  commandsIn,
  CUT_OFF,
  SUBMIT_MARKER,
  textActions,
  toolActions,
  type Action,
} from './actions';
import { Templates } from './mini/templates';
import { systemPrompt } from './prompts';
import { OBSERVATION_BYTES, type CommandOptions, type Session } from './session';
import { truncate } from '../../core/truncate';
import type { Opening } from './turn';

/** Without a config, this many replies in a row without a usable command end the loop. */
const MAX_FORMAT_ERRORS = 4;
const V1_SUBMIT_MARKER = 'MINI_SWE_AGENT_FINAL_OUTPUT';

/** How the bash agent speaks to its policy and runs commands: as the pool's agent config says, and in our own way for the rest. */
export class Manner {
  readonly limits: AgentLimits;
  readonly maxFormatErrors: number;
  private readonly templates?: Templates;
  private readonly pattern?: RegExp;
  private readonly cwd?: string;

  constructor(
    private readonly session: Session,
    private readonly instruction: string,
    private readonly spec: TrialSpec,
    private readonly config: AgentConfig | undefined,
  ) {
    this.limits = agentLimits(spec, config);
    this.maxFormatErrors =
      config?.max_format_errors === 0 ? Infinity : (config?.max_format_errors ?? MAX_FORMAT_ERRORS);
    if (!config) return;
    this.templates = new Templates(withLimitsOf(spec, config), () => ({
      task: instruction,
      n_model_calls: session.replies.length,
      elapsed_seconds: Math.floor(session.elapsedMs / 1000),
    }));
    if (config.action_regex !== undefined) this.pattern = actionPattern(config.action_regex);
    if (config.cwd !== undefined) this.cwd = posix.resolve(session.sandbox.paths.workdir, config.cwd);
  }

  /** Otherwise every command would fail, and the policy would be scored for it. */
  async assertCwdExists(): Promise<void> {
    if (this.cwd === undefined) return;
    const { returncode } = await housekeep(
      this.session.sandbox,
      this.session.context,
      'cwd',
      sh`[[ -d ${this.cwd} ]]`,
    );
    if (returncode !== 0)
      throw new TrialError(
        'task',
        `The agent config's environment.cwd, ${this.cwd}, does not exist in this task's sandbox. Correct it, or remove it to use the task's working directory.`,
      );
  }

  get opening(): Opening {
    return bashOpening(this.instruction, this.spec, this.config, this.templates);
  }

  /** A mistake comes with the text that corrects it. */
  actions({ message, finish_reason, cut_off }: Reply): Action[] {
    const isText = this.limits.actions === 'text';
    const found = isText ? textActions(message, this.pattern) : toolActions(message);
    return found.map((action, index) => {
      const isCutOff = cut_off && index === found.length - 1;
      // mini-swe-agent would run it, so a config's template has no words for this.
      if ('command' in action) return isCutOff ? { callId: action.callId, mistake: CUT_OFF } : action;
      const error = isCutOff ? CUT_OFF : action.mistake;
      const correction = this.templates?.correction({
        error,
        actions: isText ? commandsIn(message, this.pattern) : [],
        finish_reason,
        has_tool_calls: callsIn(message).length > 0,
      });
      return { ...action, mistake: correction ?? error };
    });
  }

  optionsFor(command: string): CommandOptions {
    const timeoutMs = 1000 * this.limits.command_timeout_sec;
    if (!this.config) return { timeoutMs };
    const { interpreter = [], templates } = this.config;
    const isOurShell = ['', 'bash -c'].includes(interpreter.join(' '));
    return {
      timeoutMs,
      cwd: this.cwd,
      env: { ...configEnv(this.config), ...this.session.env },
      script: isOurShell ? command : through(interpreter, command),
      // A template does its own shortening.
      ...(templates.observation !== undefined && { maxOutputBytes: MAX_OUTPUT_BYTES }),
    };
  }

  submits({ output, returncode }: CommandRun): boolean {
    const line = output.trimStart().split('\n', 1)[0]?.trim();
    return (
      returncode === 0 && (line === SUBMIT_MARKER || (line === V1_SUBMIT_MARKER && this.config?.major === 1))
    );
  }

  observation(run: CommandRun): string {
    const isWhole = this.config?.templates.observation !== undefined;
    return (
      this.templates?.observation(run) ??
      observation(isWhole ? { ...run, output: truncate(run.output, OBSERVATION_BYTES, 'middle') } : run)
    );
  }
}

/** `templates` are the config's, as they stand by now. */
export function bashOpening(
  instruction: string,
  spec: TrialSpec,
  config: AgentConfig | undefined,
  templates = config &&
    new Templates(withLimitsOf(spec, config), () => ({
      task: instruction,
      n_model_calls: 0,
      elapsed_seconds: 0,
    })),
): Opening {
  const limits = agentLimits(spec, config);
  return {
    messages: [
      { role: 'system', content: spec.system_prompt ?? templates?.opening('system') ?? systemPrompt(limits) },
      { role: 'user', content: templates?.opening('instance') ?? instruction },
    ],
    tools: limits.actions === 'tool' ? [BASH_TOOL] : undefined,
  };
}

export function configEnv({ env, forward_env }: AgentConfig): Record<string, string> {
  const forwarded = forward_env.flatMap((name): [string, string][] => {
    const value = process.env[name];
    return value === undefined ? [] : [[name, value]];
  });
  return { ...Object.fromEntries(forwarded), ...env };
}

/** A shell's start-up output, such as that of a profile, is kept out of the command's. */
function through(interpreter: string[], command: string): string {
  const words = (last: string): string => quoteAll([...interpreter, last]);
  return /(^|\/)(ba|da|z)?sh( -\S+)* -\w*c$/.test(interpreter.join(' '))
    ? `exec ${words(sh`exec >&8 2>&8 8>&-; eval ${command}`)} 8>&1 >/dev/null 2>&1`
    : `exec ${words(command)}`;
}

/** Templates that count down the turns must see the limits in force. */
function withLimitsOf({ agent }: TrialSpec, config: AgentConfig): AgentConfig {
  const variables = {
    ...config.variables,
    ...(agent.max_turns !== undefined && { step_limit: agent.max_turns }),
    ...(agent.command_timeout_sec !== undefined && { timeout: agent.command_timeout_sec }),
  };
  return { ...config, variables };
}
