//! The `llguidance` crate.

use std::panic::{AssertUnwindSafe, resume_unwind};
use std::sync::Arc;
use std::thread;

use llguidance::api::{GrammarInit, TopLevelGrammar};
use llguidance::panic_utils::catch_unwind;
use llguidance::toktrie::{SimpleVob, TokEnv, TokRxInfo, TokTrie, TokenId, TokenizerEnv};
use llguidance::{Logger, ParserFactory, TokenParser};
use tokenizers::Tokenizer;

use crate::tokenizer::TokenizerHandle;
use crate::{Reply, Result, View};

struct Vocabulary {
    tokenizer: Arc<Tokenizer>,
    trie: TokTrie,
}

impl TokenizerEnv for Vocabulary {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    /// The tokens must spell `bytes` exactly, which a tokenizer that normalizes or adds a space does not promise.
    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<TokenId> {
        let encode = |text: &str| self.tokenizer.encode_fast(text, false).map(|found| found.get_ids().to_vec());
        let tokens = self.trie.tokenize_with_greedy_fallback(bytes, |text| encode(text).unwrap_or_default());
        if self.trie.decode_raw(&tokens) == bytes { tokens } else { self.trie.greedy_tokenize(bytes) }
    }
}

pub struct GrammarsHandle(ParserFactory);

// The crate's own `Matcher` does not tell how much memory it holds.
#[derive(Clone)]
pub struct MatcherHandle {
    parser: TokenParser,
    complete: bool,
    own_bytes: usize,
}

/// The parser keeps its items and some words for each byte, and the lexer its tables, in vectors that grow by doubling.
const ITEM_BYTES: usize = 16;
const BYTES_PER_TEXT_BYTE: usize = 64;
const LEXER_SLACK: usize = 2;

impl MatcherHandle {
    fn mask(&mut self) -> Result<SimpleVob> {
        if self.complete {
            return Ok(self.parser.token_env.tok_trie().eos_token_set());
        }
        Ok(catch_unwind(AssertUnwindSafe(|| self.parser.compute_mask()))?)
    }

    fn accept(&mut self, token: TokenId) -> Result<()> {
        let parser = &mut self.parser;
        let items_before = parser.parser_stats().all_items;
        if catch_unwind(AssertUnwindSafe(|| parser.consume_token(token)))? != 0 {
            return Err("a token cannot be taken back".into());
        }
        self.complete = catch_unwind(AssertUnwindSafe(|| parser.check_stop()))?;
        self.own_bytes += ITEM_BYTES * (parser.parser_stats().all_items - items_before)
            + BYTES_PER_TEXT_BYTE * parser.token_env.tok_trie().token_len(token);
        Ok(())
    }

    fn try_text(&mut self, text: &[u8]) -> Result<bool> {
        let trie = self.parser.token_env.tok_trie();
        let tokens = trie.greedy_tokenize(text);
        if trie.decode_raw(&tokens) != text || (self.complete && !tokens.is_empty()) {
            return Ok(false);
        }
        if catch_unwind(AssertUnwindSafe(|| self.parser.validate_tokens_raw(&tokens)))? < tokens.len() {
            return Ok(false);
        }
        tokens.into_iter().try_for_each(|token| self.accept(token))?;
        Ok(true)
    }
}

/// `spellings` has every token's bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moebius_grammars_open(
    tokenizer: &TokenizerHandle,
    spellings: View<View<u8>>,
    end_tokens: View<u32>,
    opened: *mut *mut GrammarsHandle,
    reply: Reply,
) -> bool {
    reply.with(|| {
        let words: Vec<_> = spellings.items().iter().map(|word| word.items().to_vec()).collect();
        let info = TokRxInfo::new(words.len().try_into()?, end_tokens.items()[0]);
        let trie = TokTrie::from(&info, &words).with_eos_tokens(end_tokens.items());
        let vocabulary: TokEnv = Arc::new(Vocabulary { tokenizer: tokenizer.0.clone(), trie });
        let factory = ParserFactory::new_simple(&vocabulary)?;
        unsafe { *opened = Box::into_raw(Box::new(GrammarsHandle(factory))) };
        Ok("")
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn moebius_grammars_close(grammars: *mut GrammarsHandle) {
    drop(unsafe { Box::from_raw(grammars) });
}

/// `notation` is "lark" or "regex", and `limits_json` llguidance's `ParserLimits`. Compiles on a thread of its own,
/// which has a stack of `stack_bytes`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moebius_matcher_open(
    grammars: &GrammarsHandle,
    notation: View<u8>,
    source: View<u8>,
    limits_json: View<u8>,
    stack_bytes: usize,
    opened: *mut *mut MatcherHandle,
    reply: Reply,
) -> bool {
    reply.with(|| {
        let (notation, source) = (notation.text()?, source.text()?);
        let limits = serde_json::from_slice(limits_json.items())?;
        let compile = || {
            let grammar = GrammarInit::Serialized(TopLevelGrammar::from_tagged_str(notation, source)?);
            grammars.0.create_parser_from_init_ext(grammar, Logger::new(0, 0), Default::default(), limits)
        };
        let mut parser = thread::scope(|scope| -> Result<_> {
            let compiling = thread::Builder::new().stack_size(stack_bytes).spawn_scoped(scope, compile)?;
            Ok(compiling.join().unwrap_or_else(|panic| resume_unwind(panic))?)
        })?;
        parser.start_without_prompt();
        unsafe { *opened = Box::into_raw(Box::new(MatcherHandle { parser, complete: false, own_bytes: 0 })) };
        Ok("")
    })
}

/// The copy shares the lexer, under a lock.
#[unsafe(no_mangle)]
pub extern "C" fn moebius_matcher_copy(matcher: &MatcherHandle) -> *mut MatcherHandle {
    Box::into_raw(Box::new(matcher.clone()))
}

#[unsafe(no_mangle)]
pub extern "C" fn moebius_matcher_own_lexer(matcher: &mut MatcherHandle) {
    matcher.parser = matcher.parser.deep_clone();
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn moebius_matcher_close(matcher: *mut MatcherHandle) {
    drop(unsafe { Box::from_raw(matcher) });
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn moebius_matcher_mask(
    matcher: &mut MatcherHandle,
    mask: *mut u32,
    words: usize,
    reply: Reply,
) -> bool {
    reply.with(|| {
        let allowed = matcher.mask()?;
        unsafe { std::slice::from_raw_parts_mut(mask, words) }.copy_from_slice(&allowed.as_slice()[..words]);
        Ok("")
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn moebius_matcher_accept(matcher: &mut MatcherHandle, token: u32, reply: Reply) -> bool {
    reply.with(|| matcher.accept(token).map(|()| ""))
}

#[unsafe(no_mangle)]
pub extern "C" fn moebius_matcher_try_text(
    matcher: &mut MatcherHandle,
    text: View<u8>,
    accepted: &mut bool,
    reply: Reply,
) -> bool {
    reply.with(|| {
        *accepted = matcher.try_text(text.items())?;
        Ok("")
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn moebius_matcher_measure(
    matcher: &MatcherHandle,
    lexer_bytes: &mut usize,
    own_bytes: &mut usize,
    reply: Reply,
) -> bool {
    reply.with(|| {
        *lexer_bytes = LEXER_SLACK * matcher.parser.parser.lexer_stats().num_bytes;
        *own_bytes = matcher.own_bytes;
        Ok("")
    })
}
