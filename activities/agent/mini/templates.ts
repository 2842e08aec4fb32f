/** Gives a config's templates the variables that mini-swe-agent gives them. */
import { hostname, machine, release, type, version } from 'node:os';
import { TEMPLATE_NAMES, type AgentConfig, type TemplateName } from '../../../core/agent-config';
import { messageOf, TrialError } from '../../../core/errors';
import type { CommandRun } from '../../../core/trajectory';
import { OUT_OF_MEMORY, TIMED_OUT } from '../../tools/bash';
import { compileJinja, type Render } from './jinja';

/** How far the trial has come. */
export interface Standing {
  task: string;
  n_model_calls: number;
  elapsed_seconds: number;
}

/** A reply without a usable command. */
export interface FormatError {
  error: string;
  /** The commands that it held, when one was wanted. */
  actions: string[];
  finish_reason: string | null;
  has_tool_calls: boolean;
}

export class TemplateError extends TrialError {
  constructor(
    readonly template: TemplateName,
    readonly reason: string,
  ) {
    super('task', `The agent config's ${template} template cannot be rendered: ${reason}`);
  }
}

function attempt<T>(name: TemplateName, work: () => T): T {
  try {
    return work();
  } catch (error) {
    throw new TemplateError(name, messageOf(error));
  }
}

/** Each method gives undefined where the config has no such template. */
export class Templates {
  private readonly compiled = new Map<TemplateName, Render>();
  private readonly variables: Record<string, unknown>;

  constructor(
    private readonly config: AgentConfig,
    private readonly standing: () => Standing,
  ) {
    for (const name of TEMPLATE_NAMES) {
      const source = config.templates[name];
      if (source !== undefined) attempt(name, () => this.compiled.set(name, compileJinja(source)));
    }
    // As in mini-swe-agent, these describe the host.
    const uname = { system: type(), node: hostname(), release: release(), version: version() };
    this.variables = { ...uname, machine: machine(), model_cost: 0, ...config.variables };
  }

  opening(name: 'system' | 'instance'): string | undefined {
    return this.render(name, {});
  }

  observation({
    command,
    output: raw,
    returncode,
    timed_out,
    out_of_memory,
  }: CommandRun): string | undefined {
    // Python reads a command's output in text mode, except after a timeout.
    const output = timed_out ? raw : raw.replace(/\r\n?/g, '\n');
    if (this.config.major === 2) {
      const exception_info = timed_out ? TIMED_OUT : out_of_memory ? OUT_OF_MEMORY : '';
      return this.render('observation', { output: { output, returncode, exception_info } });
    }
    return timed_out
      ? this.render('timeout', { action: { action: command }, output })
      : this.render('observation', { output: { output, returncode, action: command } });
  }

  correction(mistake: FormatError): string | undefined {
    return this.render('format_error', { ...mistake });
  }

  private render(name: TemplateName, own: Record<string, unknown>): string | undefined {
    return attempt(name, () => this.compiled.get(name)?.({ ...this.variables, ...this.standing(), ...own }));
  }
}

/** Renders every template in the cases that configs tell apart, so that a mistake shows before any trial does. */
export function tryTemplates(config: AgentConfig): void {
  const late = { n_model_calls: config.max_turns ?? 1, elapsed_seconds: config.agent_timeout_sec ?? 0 };
  for (const standing of [{ n_model_calls: 1, elapsed_seconds: 0 }, late]) {
    const templates = new Templates(config, () => ({ task: 'A task.', ...standing }));
    templates.opening('system');
    templates.opening('instance');
    for (const output of ['', 'x'.repeat(100_000)])
      for (const returncode of [0, 1, -1])
        templates.observation({
          command: 'ls',
          output,
          returncode,
          timed_out: returncode < 0,
          out_of_memory: false,
        });
    for (const finish_reason of ['stop', 'length', null])
      templates.correction({ error: 'A mistake.', actions: [], finish_reason, has_tool_calls: false });
  }
}
