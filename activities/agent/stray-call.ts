/** Recognises a call that the model wrote and no parser took, so that the reply is not mistaken for a final answer. */
import { textOf, type Reply } from '../../core/trajectory';
import { withoutThought } from './actions';

/** Pieces of calls, so that one is known with either end missing. A tag that prose merely names is not among them. */
const MARKUP = [
  /<tool_calls?>\s*(?:[{[<]|$)|<tool_call>[\w.:/-]*[\n(]|(?:[}\]>)]\s{0,9}|\n)<\/tool_calls?>/, // Hermes and its kin
  /<function=[^<>\n]{1,200}>\s*(?:[{<]|$)|<parameter=[^<>\n]{1,200}>\n|<\/parameter>\s*<\/function>/, // Qwen3-Coder, Llama
  /<\/arg_key>\s*<arg_value>/, // GLM
  /<(?:\w{1,20}:)?(?:invoke|function) name="|<｜(?:tool▁call|DSML｜)/, // MiniMax, DeepSeek
  /\[TOOL_CALLS\]|<\|(?:python_tag\||tool_call|open\|>call )|\bto=functions\.|\bfunctions\.[\w-]+:\d/, // Mistral, Llama, Kimi, gpt-oss
];
const INLINE_CODE = /(?<!`)`[^`\n]+`(?!`)/g;

function holdsCall(written: string, toolNames: string[]): boolean {
  const text = written.replace(INLINE_CODE, '');
  if (MARKUP.some((markup) => markup.test(text))) return true;
  // These forms are common in other text too, so they count only with the name of a tool on offer.
  const asJson = /["'](?:arguments|parameters|input)["']\s*:/.test(text)
    ? text.matchAll(/["']name["']\s*:\s*["']([^"'\n]{1,200})/g)
    : [];
  const asCode = text.matchAll(/^\[?([\w.-]+)(?:\(\w+=|\(\)\]|\(?\{"|<\/tool_call>)/gm);
  return [...asJson, ...asCode].some(([, name = '']) => toolNames.includes(name));
}

/** For a reply without parsed calls. */
export function meantToCall({ message, finish_reason }: Reply, toolNames: string[]): boolean {
  if (message.function_call || /^malformed/i.test(finish_reason ?? '')) return true;
  const answer = withoutThought(textOf(message)).replace(/^<\/think>/, '');
  if (answer.trim() !== '') return holdsCall(answer, toolNames);
  // A model that forgets to close its thought leaves the call in it, and no answer.
  const thoughts = [textOf(message), message.reasoning_content, message.reasoning];
  return (
    finish_reason === 'tool_calls' ||
    thoughts.some((thought) => typeof thought === 'string' && holdsCall(thought, toolNames))
  );
}
