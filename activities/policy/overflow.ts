/** Tells whether an endpoint's error says that the conversation is too long. No engine has a stable code or status for it. */
import { jsonOrNull } from '../../core/parse';
import type { Message } from '../../core/trajectory';
import type { HttpReply } from './http';

/** A space stands for whatever joins two words, in prose or in a code such as `context_length_exceeded`. Its bound keeps a search linear. */
const anyOf = (phrases: string[]): RegExp =>
  new RegExp(phrases.join('|').replaceAll(' ', '[\\s_-]{0,8}'), 'i');

const TOO_LONG = anyOf([
  // OpenAI, vLLM, SGLang, Mistral, OpenRouter and xAI
  'max(imum)? (context|prompt) (length|window|size|limit)|maximum model length|context length is only',
  // SGLang, llama.cpp, LM Studio and Moonshot. llama.cpp's "Context size has been exceeded" is of a cache that all requests share.
  '(exceed|(long|great|larg)er than|not fit)[^.|]{0,40}(context (length|window|size|limit)|max model len|model token limit)',
  '(input|prompt)[^.|]{0,40}maximum (allowed|input|sequence) (input )?length',
  // OpenAI's code, LiteLLM and MiniMax
  'context (length|window|size|limit) (is )?exceed',
  // Anthropic, Bedrock, Gemini, Groq and DashScope
  '(prompt|input) (is )?too long|(prompt|input) token(s| count)[^.|]{0,20}exceed',
  'reduce the length of the messages|range of input length should be',
  // Bedrock. Its "Too many tokens, please wait" is a rate limit.
  'too many (input tokens|total text bytes|tokens:)|(request|prompt): expected maxLength|prompt: length: 1\\.\\.',
  // Vertex AI, and the limits in bytes of Gemini and Anthropic
  'input token count is \\d{1,12} but model only supports|request (payload size exceeds|exceeds the maximum (size|allowed))',
  // TGI
  'inputs` (tokens \\+ `max new tokens` must be|must have less than)',
  // vLLM, where it works the limit out from what the prompt leaves
  'max tokens must be at least 1, got\\s-\\d',
]);

/** Such errors often name the context too, as the thing to turn down. */
const SERVER_TROUBLE = anyOf([
  'rate limit|too many requests|tokens per (sec|min|hour|day)|\\bTPM\\b|\\bquota\\b|overloaded',
  // OpenRouter's "Prompt tokens limit exceeded" is of what the account can pay for.
  'prompt tokens limit exceeded|\\bcredits\\b',
  '(out of|not enough|insufficient) (\\w{1,6} )?memory|\\bOOM\\b|(failed to|cannot) allocate|kv cache|cuda error',
]);

/** llama.cpp goes on with the text that it has just sampled. */
const QUOTE_OPENS = anyOf(['failed to parse input at pos']);

const TELLING = new RegExp(
  [TOO_LONG, SERVER_TROUBLE, QUOTE_OPENS].map(({ source }) => source).join('|'),
  'gi',
);

/** Groq hands back the text that it has just sampled, and OpenRouter the errors of the providers that it tried first. */
const BESIDE_THE_POINT = ['failed_generation', 'previous_errors'];

function stringsIn(value: unknown): string[] {
  if (typeof value === 'string') return [value];
  if (typeof value !== 'object' || value === null) return [];
  return Object.entries(value).flatMap(([key, item]) =>
    BESIDE_THE_POINT.includes(key) ? [] : stringsIn(item),
  );
}

const wordsOf = ({ text }: HttpReply): string => stringsIn(jsonOrNull(text) ?? text).join(' | ');

function defusedText(text: string): string {
  const once = text.replace(TELLING, (phrase) => `z${phrase.slice(1)}`);
  // Phrases may overlap.
  return once === text ? text : defusedText(once);
}

/** With a letter changed in each phrase that could sway the reading of an error. */
function defused(value: unknown): unknown {
  if (typeof value === 'string') {
    // A call's arguments can spell a phrase with escapes, which the server undoes.
    const plain = value.replace(/\\u00([2-7][\da-f])/gi, (escape, hex: string) => {
      const char = String.fromCharCode(parseInt(hex, 16));
      return '"\\'.includes(char) ? escape : char;
    });
    const safe = defusedText(plain);
    return safe === plain ? value : safe;
  }
  if (Array.isArray(value)) return value.map(defused);
  if (typeof value !== 'object' || value === null) return value;
  return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, defused(item)]));
}

/**
 * The endpoint's words, if they say that the request is too long.
 *
 * An error may quote the conversation, and the conversation may quote an error, so the two cannot be told apart. Where the
 * conversation has a telling phrase, `resend` asks again without any, and gives the error that counts, if there is one.
 */
export async function overflowIn(
  error: HttpReply,
  messages: Message[],
  resend: (defused: Message[]) => Promise<HttpReply | undefined>,
): Promise<string | undefined> {
  if (!TOO_LONG.test(wordsOf(error))) return undefined;
  const safe = defused(messages) as Message[];
  const own = JSON.stringify(safe) === JSON.stringify(messages) ? error : await resend(safe);
  if (!own) return undefined;
  const all = wordsOf(own);
  const words = all.slice(0, QUOTE_OPENS.exec(all)?.index);
  return TOO_LONG.test(words) && !SERVER_TROUBLE.test(words) ? words : undefined;
}
