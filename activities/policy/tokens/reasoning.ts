/** Some formats mark reasoning and the answer in their own way. The agents know only `<think>`, then the answer. */
import type { ToolFormat } from '../../../core/request';

/** How a generation prompt leaves reasoning open. */
export const OPEN_REASONING = /(?:<think>|<\|open\|>think<\|sep\|>)\s*$/;

/** A thought that names the closing tag must not end there. */
const defused = (thought: string): string => thought.replaceAll('</think>', '<\\/think>');

/** Harmony's messages to a tool stay as they are, for the parser of calls. */
function fromHarmony(text: string): string {
  const thoughts: string[] = [];
  const said: string[] = [];
  for (const [index, message] of text.split('<|end|><|start|>assistant').entries()) {
    const [header = '', channel] =
      /^<\|channel\|>(\w+)(?: ?(?:<\|constrain\|>)?\b\w+)?<\|message\|>/.exec(message) ?? [];
    const body = message.slice(header.length).replace(/<\|end\|>$/, '');
    if (channel === 'analysis') thoughts.push(defused(body));
    else if (channel) said.push(body);
    else said.push(index === 0 ? message : `<|start|>assistant${message}`);
  }
  const thought =
    thoughts.length > 0 ? `<think>${thoughts.join('\n')}${said.length > 0 ? '</think>' : ''}` : '';
  return thought + said.join('\n');
}

function fromKimiK3(text: string): string {
  const [opener, closer] = ['<|open|>think<|sep|>', '<|close|>think<|sep|>'];
  const answer = (rest: string): string =>
    rest.replace(/<\|(?:open|close)\|>(?:response|message)<\|sep\|>/g, '');
  if (!text.startsWith(opener)) return answer(text);
  const end = text.indexOf(closer);
  if (end < 0) return `<think>${defused(text.slice(opener.length))}`;
  return `<think>${defused(text.slice(opener.length, end))}</think>${answer(text.slice(end + closer.length))}`;
}

export function withThinkTags(text: string, format: ToolFormat | undefined): string {
  if (format === 'harmony') return fromHarmony(text);
  return format === 'kimi_k3' ? fromKimiK3(text) : text;
}
