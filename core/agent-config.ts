/** What an operator's mini-swe-agent config asks of the bash agent. It belongs to a pool, so no request can set it. */
import { z } from 'zod';
import { MAX_SECONDS, type TaskTimeouts } from './deadlines';
import { AGENT_DEFAULTS, type TrialSpec } from './request';

export const TEMPLATE_NAMES = ['system', 'instance', 'observation', 'timeout', 'format_error'] as const;
export type TemplateName = (typeof TEMPLATE_NAMES)[number];

export const agentConfigSchema = z.object({
  /** The major version of mini-swe-agent that it was written for. */
  major: z.literal([1, 2]),
  templates: z.partialRecord(z.enum(TEMPLATE_NAMES), z.string()),
  /** The config's own settings, which its templates may read. */
  variables: z.record(z.string(), z.unknown()),
  actions: z.enum(['tool', 'text']),
  action_regex: z.string().optional(),
  max_turns: z.int().optional(),
  command_timeout_sec: z.number().optional(),
  agent_timeout_sec: z.number().optional(),
  /** This many replies in a row without a command end the loop. 0: none do. */
  max_format_errors: z.int(),
  no_network: z.boolean(),
  cwd: z.string().optional(),
  env: z.record(z.string(), z.string()),
  forward_env: z.array(z.string()),
  interpreter: z.array(z.string()).optional(),
});
export type AgentConfig = z.output<typeof agentConfigSchema>;

export type AgentLimits = Required<Pick<TrialSpec['agent'], keyof typeof AGENT_DEFAULTS>>;

/** The request's, else the config's, else the defaults. */
export function agentLimits({ agent }: TrialSpec, config?: AgentConfig): AgentLimits {
  return {
    actions: agent.actions ?? config?.actions ?? AGENT_DEFAULTS.actions,
    max_turns: agent.max_turns ?? config?.max_turns ?? AGENT_DEFAULTS.max_turns,
    command_timeout_sec:
      agent.command_timeout_sec ?? config?.command_timeout_sec ?? AGENT_DEFAULTS.command_timeout_sec,
  };
}

/** A config can take the network away. No request can give it back. */
export function underConfig(spec: TrialSpec, config: AgentConfig | undefined): TrialSpec {
  if (spec.agent.name !== 'bash' || !config?.no_network) return spec;
  return { ...spec, guards: { ...spec.guards, no_network: true } };
}

/** A config's time limit takes the place of the task's. It is for one run of the agent, so each of a task's steps has it. */
export function timeoutsUnder(config: AgentConfig | undefined, task: TaskTimeouts): TaskTimeouts {
  const agent_sec = config?.agent_timeout_sec;
  if (agent_sec === undefined) return task;
  const steps = task.steps?.map((step) => ({ ...step, agent_sec }));
  return { ...task, steps, agent_sec: Math.min(agent_sec * (steps?.length ?? 1), MAX_SECONDS) };
}
