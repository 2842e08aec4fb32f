import type { AgentLimits } from '../../core/agent-config';
import type { Message } from '../../core/trajectory';
import { SUBMIT_MARKER } from './actions';

const HOW_TO_ACT = {
  tool: 'You act by calling the bash tool. Every reply must call it at least once.',
  text: 'You act by writing a command in a fenced code block tagged bash. Every reply must hold exactly one such block.',
};

export function systemPrompt(agent: AgentLimits): string {
  return [
    'You are a software engineer who works alone on a Linux machine. Nobody will answer questions.',
    HOW_TO_ACT[agent.actions],
    '',
    '- Each command starts a new shell in the working directory. Files persist; `cd` and variables do not.',
    '- There is no terminal and no input, so avoid editors, pagers and prompts.',
    `- A command is killed after ${agent.command_timeout_sec} seconds. Put longer jobs in the background, with their output in a file.`,
    '- Long output loses its middle. Print only what you need.',
    '',
    `When the task is done, run \`echo ${SUBMIT_MARKER}\` by itself. That ends your work, and it is then graded.`,
  ].join('\n');
}

export function toolOpeningMessages(instruction: string, systemPrompt?: string): Message[] {
  const system = [
    'You work alone on a task, using the tools that you are given. Nobody will answer questions.',
    'When the task is done, reply without a tool call. That ends your work, and it is then graded.',
  ];
  return [
    { role: 'system', content: systemPrompt ?? system.join('\n') },
    { role: 'user', content: instruction },
  ];
}
