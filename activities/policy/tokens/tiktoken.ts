/** Kimi's models come without a tokenizer.json. This makes one from the files that they have. */

/** The tokens with their ranks, and the code that has the pattern to split a text by. The code is read, never run. */
export const TIKTOKEN_FILES = ['tiktoken.model', 'tokenization_kimi.py'];

/** Byte-level BPE spells each byte as a printable character. */
export function byteAlphabet(): string[] {
  let spare = 256;
  return Array.from({ length: 256 }, (_, byte) => {
    const printable = (byte > 32 && byte < 127) || (byte > 160 && byte !== 173);
    return String.fromCharCode(printable ? byte : spare++);
  });
}

function vocabularyIn(ranks: string): Map<string, number> {
  const alphabet = byteAlphabet();
  const lines = ranks.trimEnd().split('\n');
  return new Map(
    lines.map((line, index) => {
      const [, base64, rank] = /^([\w+/=]+) (\d+)\r?$/.exec(line) ?? [];
      if (base64 === undefined)
        throw new Error(`line ${index + 1} of tiktoken.model is not a token and its rank`);
      return [Array.from(Buffer.from(base64, 'base64'), (byte) => alphabet[byte]).join(''), Number(rank)];
    }),
  );
}

/** tiktoken joins any two neighbours that make a token, the lowest rank first. */
function mergesOf(vocabulary: Map<string, number>): string[][] {
  const merges: string[][] = [];
  for (const [token] of [...vocabulary].sort(([, a], [, b]) => a - b)) {
    for (let at = 1; at < token.length; at++) {
      const halves = [token.slice(0, at), token.slice(at)];
      if (halves.every((half) => vocabulary.has(half))) merges.push(halves);
    }
  }
  return merges;
}

function patternIn(code: string): string {
  const list = /pat_str = "\|"\.join\(\s*\[((?:\s*r""".*""",?)+)\s*\]/.exec(code)?.[1];
  if (list === undefined) throw new Error('tokenization_kimi.py has no pat_str in the form that we know');
  return [...list.matchAll(/r"""(.*?)"""/g)].map(([, alternative]) => alternative).join('|');
}

/** `added` is the `added_tokens_decoder` of tokenizer_config.json. */
export function fromTiktoken(ranks: string, code: string, added: Record<string, object>): object {
  const vocabulary = vocabularyIn(ranks);
  const byteLevel = { type: 'ByteLevel', add_prefix_space: false, use_regex: false };
  const split = { type: 'Split', pattern: { Regex: patternIn(code) }, behavior: 'Isolated', invert: false };
  return {
    added_tokens: Object.entries(added).map(([id, token]) => ({ ...token, id: Number(id) })),
    normalizer: null,
    pre_tokenizer: { type: 'Sequence', pretokenizers: [split, byteLevel] },
    post_processor: null,
    decoder: byteLevel,
    model: {
      type: 'BPE',
      vocab: Object.fromEntries(vocabulary),
      merges: mergesOf(vocabulary),
      ignore_merges: true,
    },
  };
}
